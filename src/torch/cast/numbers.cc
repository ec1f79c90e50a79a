#include "torch/cast/numbers.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>

#include <ATen/functorch/TensorWrapper.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "core/formats.h"
#include "torch/cast/hints.h"
#include "torch/cast/masks.h"
#include "torch/cast/value_facts.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// Python's numbers reach most ops as tensors. While sizes are symbolic, one stands for any size.
std::optional<double> wrapped_number(const at::Tensor& tensor) {
  constexpr int64_t kAnySize = 7777777;
  if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      tensor.key_set().has(c10::DispatchKey::Python) || !tensor.is_cpu()) {
    return std::nullopt;
  }
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor)) {
    return wrapped_number(wrapper->value());
  }
  if (!tensor.has_storage()) return std::nullopt;
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() != at::kLong) return std::nullopt;
  const int64_t number = *tensor.const_data_ptr<int64_t>();
  return number == kAnySize ? std::nullopt : std::optional(static_cast<double>(number));
}

template <class Round>
double rounded(double number, Dtype dtype, const Round& to_integer) {
  const double size = std::max(std::abs(number), smallest_normal(dtype));
  const double spacing = std::ldexp(2 * unit_roundoff(dtype), std::ilogb(size));
  const double limit = largest_finite(dtype);
  return std::clamp(to_integer(number / spacing) * spacing, -limit, limit);
}

double round_to_nearest(double number, Dtype dtype) {
  return rounded(number, dtype, [](double x) { return std::nearbyint(x); });
}

bool is_whole(double number) { return number == std::floor(number); }

// Such a number is there to keep something off that whole number.
bool rounds_to_whole(double number, Dtype dtype) {
  return !is_whole(number) && is_whole(round_to_nearest(number, dtype));
}

bool is_bound(Meaning meaning) {
  return meaning == Meaning::lower_bound || meaning == Meaning::upper_bound;
}

bool is_lost(double number, Meaning meaning, Dtype dtype, bool writes) {
  if (meaning == Meaning::margin) return rounds_to_whole(1 - number, dtype);
  if (std::abs(number) > largest_finite(dtype)) {
    return meaning == Meaning::term || meaning == Meaning::factor;
  }
  if (writes || !rounds_to_whole(number, dtype)) return false;
  // Any scale, such as the root of a width, may happen to lie close to a whole number.
  const double whole = std::abs(round_to_nearest(number, dtype));
  return is_bound(meaning) || whole == 1 || (whole == 0 && meaning != Meaning::factor);
}

// Reading it could wait for a GPU.
bool may_be_epsilon(const c10::IValue& term) {
  return term.isTensor() && term.toTensor().scalar_type() == at::kFloat &&
         term.toTensor().dim() == 0 && !term.toTensor().requires_grad();
}

// As in `mask * torch.tensor(-1e9)`. Only the host's can be read without waiting. Any other is
// suspect unless what it multiplies has a gradient, which no mask has.
bool is_number_past(const c10::IValue& factor, const c10::IValue& other, Dtype dtype) {
  if (!factor.isTensor() || !other.isTensor()) return false;
  const at::Tensor& tensor = factor.toTensor();
  if (tensor.dim() != 0 || tensor.scalar_type() != at::kFloat) return false;
  if (is_on_host(tensor)) return std::abs(*tensor.const_data_ptr<float>()) > largest_finite(dtype);
  return has_narrow_range(dtype) && !tensor.requires_grad() && !other.toTensor().requires_grad();
}

bool is_vector(const at::Tensor& tensor) {
  const auto is_long = [](const c10::SymInt& size) { return TORCH_GUARD_OR_TRUE(size.sym_ne(1)); };
  return !tensor.is_nested() && std::ranges::count_if(tensor.sym_sizes(), is_long) <= 1;
}

// torch would round the positions to the type of the frequencies.
bool scales_positions(const c10::IValue& positions, const c10::IValue& frequencies) {
  return positions.isTensor() && frequencies.isTensor() &&
         has_large_integers(positions.toTensor()) && is_vector(frequencies.toTensor());
}

// As when masked scores are divided by a temperature.
bool moves_mask(const c10::IValue& first, Meaning meaning) {
  return (meaning == Meaning::term || meaning == Meaning::factor) && first.isTensor() &&
         hint_of(first.toTensor()) == Hint::mask;
}

double fitted(double number, Meaning meaning, Dtype dtype) {
  if (meaning == Meaning::lower_bound) return round_up(number, dtype);
  if (meaning == Meaning::upper_bound) return round_down(number, dtype);
  if (meaning != Meaning::fill && meaning != Meaning::term) return number;
  const double size = std::max(std::abs(number), number == 0 ? 0 : smallest_subnormal(dtype));
  return std::copysign(std::min(size, largest_finite(dtype)), number);
}

// On the tensor's device, since reading it would wait for a GPU.
at::Tensor fitted_bound(const at::Tensor& bound, Meaning meaning, Dtype dtype) {
  const bool is_lower = meaning == Meaning::lower_bound;
  const at::Tensor nearest = saturated(bound.detach(), dtype);
  const at::Tensor outside = is_lower ? nearest.lt(bound) : nearest.gt(bound);
  const double far = is_lower ? largest_finite(dtype) : -largest_finite(dtype);
  const at::Tensor inside = nearest.nextafter(at::full_like(nearest, far));
  at::Tensor result = bound.to(scalar_type(dtype));
  overwrite(result, at::where(outside, inside, nearest));
  return result;
}

}  // namespace

std::optional<double> finite_number(const c10::IValue& value) {
  std::optional<double> number;
  if (value.isDouble() || value.isInt()) number = value.toScalar().toDouble();
  if (value.isTensor()) number = wrapped_number(value.toTensor());
  if (!number || !std::isfinite(*number)) return std::nullopt;
  const double limit = largest_finite(Dtype::fp32);
  return static_cast<float>(std::clamp(*number, -limit, limit));
}

bool is_huge(double number) { return std::abs(number) > largest_finite(Dtype::fp16) / 4; }

bool is_spoilt(double number, Dtype dtype) {
  const std::optional<double> wide = finite_number(number);
  if (!wide) return false;
  const double narrow = round_to_nearest(*wide, dtype);
  return narrow != *wide && is_whole(narrow);
}

double fitted_fill(double number, Dtype dtype) {
  return std::isfinite(number) ? fitted(number, Meaning::fill, dtype) : number;
}

double round_up(double number, Dtype dtype) {
  return rounded(number, dtype, [](double x) { return std::ceil(x); });
}

double round_down(double number, Dtype dtype) {
  return rounded(number, dtype, [](double x) { return std::floor(x); });
}

bool has_large_integers(const at::Tensor& tensor) {
  return at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) &&
         tensor.element_size() > 1 && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

bool loses_number(const Call& call, Dtype dtype) {
  return std::ranges::any_of(call.facts().values->numbers, [&](const NumberArgument& argument) {
    const c10::IValue& value = call.arguments()[argument.index];
    const bool writes = call.op().schema().is_mutable();
    const c10::IValue& first = call.arguments()[0];
    if (const auto number = finite_number(value)) {
      return is_lost(*number, argument.meaning, dtype, writes) ||
             moves_mask(first, argument.meaning);
    }
    if (argument.meaning == Meaning::factor &&
        (is_number_past(value, first, dtype) || is_number_past(first, value, dtype))) {
      return true;
    }
    if (writes) return false;
    if (argument.meaning == Meaning::term) return has_narrow_range(dtype) && may_be_epsilon(value);
    return argument.meaning == Meaning::factor &&
           (scales_positions(first, value) || scales_positions(value, first));
  });
}

bool has_huge_number(const Call& call) {
  return std::ranges::any_of(call.facts().values->numbers, [&](const NumberArgument& argument) {
    const double number = finite_number(call.arguments()[argument.index]).value_or(0);
    return !is_bound(argument.meaning) && is_huge(number);
  });
}

void fit_numbers(Call& call, Dtype dtype) {
  if (dtype == Dtype::fp32) return;
  for (const auto& [index, meaning] : call.facts().values->numbers) {
    c10::IValue& value = call.arguments()[index];
    if (const auto number = finite_number(value)) {
      const double fit = fitted(*number, meaning, dtype);
      if (fit == *number) continue;
      value = value.isTensor() ? c10::IValue(at::native::wrapped_scalar_tensor(fit)) : fit;
    } else if (is_bound(meaning) && value.isTensor() && value.toTensor().defined() &&
               value.toTensor().scalar_type() == at::kFloat && takes_any_op(value.toTensor())) {
      value = fitted_bound(value.toTensor(), meaning, dtype);
    }
  }
}

}  // namespace mezzo
