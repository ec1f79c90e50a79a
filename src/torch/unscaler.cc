#include "torch/unscaler.h"

#include <ATen/ops/empty_like.h>

#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo {

void Unscaler::add(const Gradient& gradient, const at::Tensor& result) {
  kept_alive_.insert(kept_alive_.end(), {gradient.values, result});
  jobs_[result.device()].push_back(
      {.gradient = {.values = const_span(gradient.values), .multiplier = gradient.multiplier},
       .result = mutable_span(result)});
}

void Unscaler::add_in_place(const Gradient& gradient) {
  if (fits_step(gradient.values)) {
    add(gradient, gradient.values);
  } else {
    gradient.values.mul_(gradient.multiplier);
  }
}

at::Tensor Unscaler::add_widened(const Gradient& gradient) {
  const auto& [values, multiplier] = gradient;
  if (!fits_step(values)) {
    return values.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).mul_(multiplier);
  }
  at::Tensor result = at::empty_like(values, at::kFloat);
  add(gradient, result);
  return result;
}

void Unscaler::run() {
  for (const auto& [device, jobs] : jobs_) step_kernels(device).unscale(jobs);
}

}  // namespace mezzo
