#include "torch/cast/chosen_types.h"

#include <format>
#include <limits>

#include "core/formats.h"
#include "torch/cast/hints.h"
#include "torch/cast/masks.h"
#include "torch/cast/numbers.h"
#include "torch/cast/softmax.h"
#include "torch/cast/value_facts.h"
#include "torch/masters/storage.h"
#include "torch/masters/values.h"
#include "torch/routes/sparse.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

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

bool holds_positions(const at::Tensor& tensor) {
  return tensor.is_floating_point() ? hint_of(tensor) == Hint::positions : holds_counts(tensor);
}

// Whether `type` lacks a whole number among them. Where they cannot be read, their count tells.
bool loses_positions(const at::Tensor& positions, at::ScalarType type) {
  const auto exact =
      static_cast<int64_t>(1 / unit_roundoff(find_dtype(type).value_or(Dtype::fp32)));
  if (!is_on_host(positions)) return TORCH_GUARD_OR_FALSE(positions.sym_numel().sym_gt(exact));
  const at::Tensor wide = positions.detach().to(at::kFloat);
  return wide.frac().eq(0).logical_and(wide.to(type).ne(wide)).any().item<bool>();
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
  const bool stays_exact =
      holds_positions(source) && (type == at::kFloat || widen_dtype_argument(call, region));
  const Hint hint = stays_exact ? Hint::positions : prepare_source(call, 0, type);
  const UsersCopy users_copy;
  call.run();
  return hint;
}

// (self, src)
Hint run_copy(Call& call, const Region& region) {
  make_room_for(call.arguments()[1].toTensor(), call.arguments()[0].toTensor(), region);
  const Hint hint = prepare_source(call, 1, call.arguments()[0].toTensor().scalar_type());
  const UsersCopy users_copy;
  call.run();
  // Positions that are copied into a part of a tensor say nothing about the rest.
  return hint == Hint::mask || hint == Hint::maybe_mask ? hint : Hint::none;
}

Hint run_kind(Call& call, const Region& region) {
  const Kind kind = call.facts().values->kind;
  if (kind == Kind::conversion) return run_conversion(call, region);
  if (kind == Kind::copy) return run_copy(call, region);
  const Hint hint = hint_for_result(call);
  if (kind == Kind::constant) {
    run_constant(call, region);
  } else if (kind == Kind::sparse_sum) {
    run_sparse_sum(call);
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
  if (!stands_for_fp32(chosen_type(call), region)) return false;
  dtype_argument(call) = at::kFloat;
  return true;
}

bool stands_for_fp32(at::ScalarType type, const Region& region) {
  const bool is_weights = region.dtype == Dtype::fp32 || scalar_type(region.dtype) == type;
  return region.in_model && is_16_bit(type) && is_weights;
}

bool widen_in_place(const at::Tensor& target, const Region& region) {
  if (!stands_for_fp32(target.scalar_type(), region) || !is_plain(target) ||
      target.requires_grad() || has_master(target)) {
    return false;
  }
  const at::Tensor base = target.is_view() ? at::Tensor(target._base()) : target;
  if (target.storage().use_count() != (target.is_view() ? 2 : 1) || !base.is_alias_of(target) ||
      base.scalar_type() != target.scalar_type() || base.storage_offset() != 0 ||
      !base.is_non_overlapping_and_dense()) {
    return false;
  }
  const Bookkeeping guard(target.is_inference());
  const at::Tensor wide = widen(base);
  target.set_data(wide.as_strided(target.sizes(), target.strides(), target.storage_offset()));
  if (!base.is_same(target)) base.set_data(wide);
  return true;
}

void make_room_for(const at::Tensor& source, const at::Tensor& target, const Region& region) {
  const at::ScalarType type = target.scalar_type();
  const NoAutocast no_autocast;
  if (!stands_for_fp32(type, region) || !holds_positions(source) || has_master(target)) return;
  const bool loses = loses_positions(source, type);
  if ((!loses && is_on_host(source)) || widen_in_place(target, region) || !loses) return;
  warn(std::format(
      "the model writes positions into a {} tensor, which rounds the large ones; make that tensor "
      "in fp32, since every op takes mixed types",
      name_of(dtype_of(target))));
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
