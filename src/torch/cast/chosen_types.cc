#include "torch/cast/chosen_types.h"

#include <limits>

#include "core/formats.h"
#include "torch/cast/hints.h"
#include "torch/cast/masks.h"
#include "torch/cast/numbers.h"
#include "torch/cast/softmax.h"
#include "torch/cast/value_facts.h"
#include "torch/masters/values.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

c10::IValue& dtype_argument(const Call& call) {
  return call.arguments()[call.facts().dtype_argument.value_or(0)];
}

// Undefined for torch's default.
at::ScalarType chosen_type(const Call& call) {
  if (call.has_dtype_argument()) return dtype_argument(call).toScalarType();
  const c10::IValue& first = call.arguments()[0];
  return first.isTensor() ? first.toTensor().scalar_type() : at::ScalarType::Undefined;
}

double number_or(const c10::IValue& value, double fallback) {
  return value.isDouble() ? value.toDouble() : fallback;
}

void run_constant(Call& call, const Region& region) {
  if (const auto dtype = find_dtype(chosen_type(call)); dtype && *dtype != Dtype::fp32) {
    if (!loses_number(call, *dtype) || !widen_dtype_argument(call, region)) {
      fit_numbers(call, *dtype);
    }
  }
  call.run();
}

void run_draw(Call& call, const Region& region) {
  const at::ScalarType type = chosen_type(call);
  if (!is_16_bit(type) || widen_dtype_argument(call, region)) {
    call.run();
    return;
  }
  const DrawLimits limits(call, find_dtype(type).value_or(Dtype::fp32));
  const bool is_pinned = call.argument("pin_memory").toOptional<bool>().value_or(false);
  dtype_argument(call) = at::kFloat;
  call.run();
  const at::Tensor draws = limits.applied_to(call.results()[0].toTensor()).to(type);
  call.results()[0] = is_pinned ? draws.pin_memory() : draws;
}

// Readies the tensor at `index` to be rounded to `type`. Returns the hint for the result.
Hint prepare_source(Call& call, size_t index, at::ScalarType type) {
  const at::Tensor source = call.arguments()[index].toTensor();
  const Hint hint = hint_of(source);
  if (!is_16_bit(type) || !may_be_fp32_mask(source)) return hint;
  call.arguments()[index] = raised_into_range(source, find_dtype(type).value_or(Dtype::fp32));
  return hint == Hint::mask ? hint : Hint::maybe_mask;
}

bool changes_only_type(const Call& call) {
  const at::Device here = call.arguments()[0].toTensor().device();
  const auto format = call.argument("memory_format").toOptional<at::MemoryFormat>();
  return call.argument("device").toOptional<at::Device>().value_or(here) == here &&
         format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
}

// (self, dtype)
Hint run_conversion(Call& call, const Region& region) {
  const at::Tensor source = call.arguments()[0].toTensor();
  const at::ScalarType type = chosen_type(call);
  if (const at::Tensor saved = saved_probabilities(source, type);
      saved.defined() && changes_only_type(call)) {
    call.finish(saved);
    return Hint::none;
  }
  const bool counts =
      source.is_floating_point() ? hint_of(source) == Hint::positions : holds_counts(source);
  const bool stays_exact = counts && (type == at::kFloat || widen_dtype_argument(call, region));
  const Hint hint = stays_exact ? Hint::positions : prepare_source(call, 0, type);
  const UsersCopy users_copy;
  call.run();
  return hint;
}

// (self, src)
Hint run_copy(Call& call) {
  const Hint hint = prepare_source(call, 1, call.arguments()[0].toTensor().scalar_type());
  const UsersCopy users_copy;
  call.run();
  // Positions that are copied into a part of a tensor say nothing about the rest.
  return hint == Hint::mask || hint == Hint::maybe_mask ? hint : Hint::none;
}

Hint run_kind(Call& call, const Region& region) {
  const Kind kind = call.facts().values->kind;
  if (kind == Kind::conversion) return run_conversion(call, region);
  if (kind == Kind::copy) return run_copy(call);
  const Hint hint = hint_for_result(call);
  if (kind == Kind::constant) {
    run_constant(call, region);
  } else if (kind == Kind::draw) {
    run_draw(call, region);
  } else {
    widen_dtype_argument(call, region);
    call.run();
  }
  return hint;
}

}  // namespace

void run_in_chosen_type(Call& call, const Region& region) {
  const NoAutocast no_autocast;
  const Hint hint = run_kind(call, region);
  leave_hint(call.results()[0].toTensor(), hint);
}

bool widen_dtype_argument(Call& call, const Region& region) {
  const at::ScalarType type = chosen_type(call);
  const bool is_weights = region.dtype == Dtype::fp32 || scalar_type(region.dtype) == type;
  if (!region.in_model || !is_16_bit(type) || !is_weights) return false;
  dtype_argument(call) = at::kFloat;
  return true;
}

DrawLimits::DrawLimits(const Call& call, Dtype dtype) {
  const double from = number_or(call.argument("from"), 0);
  const double to = number_or(call.argument("to"), 1);
  const double step = (to - from) * unit_roundoff(Dtype::fp32);
  const bool is_exponential = call.argument("lambd").isDouble();
  lowest_ = round_up(from + (step / number_or(call.argument("lambd"), 1)), dtype);
  highest_ = is_exponential ? largest_finite(dtype) : round_down(to - step, dtype);
}

at::Tensor DrawLimits::applied_to(const at::Tensor& draws) const {
  return lowest_ <= highest_ ? draws.clamp(lowest_, highest_) : draws;
}

}  // namespace mezzo
