#include "torch/cast/masks.h"

#include <ATen/ops/rsub.h>
#include <ATen/ops/where.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cmath>

#include "core/formats.h"
#include "torch/cast/hints.h"
#include "torch/cast/value_facts.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// Times this, a finite value is at most 4, which vanishes beside the lowest number of any format.
// An infinite one stays infinite. That takes one launch, where a test and a choice take two.
double vanishing_factor(const at::Tensor& tensor) { return smallest_normal(dtype_of(tensor)); }

bool is_summable(const c10::IValue& value) {
  return value.isTensor() && find_dtype(value.toTensor().scalar_type()) &&
         takes_any_op(value.toTensor());
}

// A mask from outside the region has no hint. It has no gradient either, and often serves several
// heads at once.
bool may_mask(const at::Tensor& term, const at::Tensor& scores) {
  if (hint_of(term) != Hint::none) return true;
  if (term.requires_grad() || term.dim() == 0) return false;
  return scores.requires_grad() ||
         (term.dim() >= 2 && TORCH_GUARD_OR_FALSE(term.sym_numel().sym_lt(scores.sym_numel())));
}

bool may_overflow(const at::Tensor& first, const at::Tensor& second, Dtype dtype) {
  if (second.scalar_type() == at::kFloat && second.dim() > 0) return true;
  return has_narrow_range(dtype) && (may_mask(second, first) || may_mask(first, second));
}

// Zero if it is not known.
double sign_of(const c10::IValue& weight) {
  if (!weight.isDouble() && !weight.isInt()) return 0;
  const double number = weight.toScalar().toDouble();
  return number == 0 ? 0 : std::copysign(1, number);
}

at::Tensor floor_of_term(const at::Tensor& term, double sign, Dtype dtype) {
  const at::Tensor values = dtype_of(term) == dtype ? term.detach() : widen(term.detach());
  return at::rsub(values, -largest_finite(dtype), -sign * vanishing_factor(values))
      .to(scalar_type(dtype));
}

// (self, left, right, beta). A vector is a layer's bias.
at::Tensor floor_of_product(const Call& call, Dtype dtype) {
  const at::Tensor& term = call.arguments()[0].toTensor();
  const bool fits = !has_narrow_range(dtype) && term.scalar_type() != at::kFloat;
  const bool is_bias = term.dim() < 2 && call.facts().name == "aten::addmm";
  const double sign = fits || is_bias ? 0 : sign_of(call.argument("beta"));
  const NoAutocast no_autocast;
  return sign == 0 ? at::Tensor() : floor_of_term(term, sign, dtype);
}

}  // namespace

// While torch.compile traces, every tensor is a subclass.
bool takes_any_op(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         (!tensor.key_set().has(c10::DispatchKey::Python) ||
          c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE));
}

void overwrite(const at::Tensor& result, const at::Tensor& values) {
  result.detach().copy_(values);
}

at::Tensor saturated(const at::Tensor& tensor, Dtype dtype) {
  if (dtype == Dtype::fp32 || dtype == dtype_of(tensor)) return tensor.to(scalar_type(dtype));
  const at::Tensor wide = widen(tensor);
  const double limit = largest_finite(dtype);
  return at::where(wide.isinf(), wide, wide.clamp(-limit, limit)).to(scalar_type(dtype));
}

bool may_be_fp32_mask(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && !tensor.requires_grad() &&
         hint_of(tensor) != Hint::no_mask;
}

at::Tensor raised_into_range(const at::Tensor& tensor, Dtype dtype) {
  if (!takes_any_op(tensor)) return tensor;
  return tensor.clamp_min(-largest_finite(dtype)).add(tensor, vanishing_factor(tensor));
}

at::Tensor floor_of_sum(const Call& call, Dtype dtype) {
  const Kind kind = call.facts().values->kind;
  const std::span<c10::IValue> a = call.arguments();
  if (kind == Kind::sum_with_product && is_summable(a[0])) return floor_of_product(call, dtype);
  if (kind != Kind::sum && kind != Kind::difference) return {};
  if (!is_summable(a[0]) || !is_summable(a[1])) return {};
  const at::Tensor& first = a[0].toTensor();
  const at::Tensor& second = a[1].toTensor();
  if (!may_overflow(first, second, dtype)) return {};
  const double sign = sign_of(call.argument("alpha")) * (kind == Kind::sum ? 1 : -1);
  if (sign == 0) return {};
  const NoAutocast no_autocast;
  return floor_of_term(second, sign, dtype).add(first.detach(), vanishing_factor(first));
}

void raise_to_floor(const at::Tensor& result, const at::Tensor& floor) {
  const NoAutocast no_autocast;
  if (is_plain(result)) {
    result.detach().clamp_min_(floor);
  } else {
    overwrite(result, result.detach().maximum(floor));  // vmap has no rule for the other.
  }
}

}  // namespace mezzo
