#pragma once

// Multiplies many gradients by their factors, in one launch on each device.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo {

// The true gradient is `values` times `multiplier`. Without a gradient, `values` is undefined.
struct Gradient {
  at::Tensor values;
  double multiplier = 1;
};

// A result is ready once its queue has run.
using Unscalings = JobQueue<kernels::Unscaling>;

inline void queue_unscaling(const Gradient& gradient, const at::Tensor& result, Unscalings& queue) {
  queue.add(result.device(),
            {.gradient = {.values = const_span(gradient.values), .multiplier = gradient.multiplier},
             .result = mutable_span(result)},
            {gradient.values, result});
}

inline void multiply_in_place(const Gradient& gradient, Unscalings& queue) {
  if (fits_jobs(gradient.values)) {
    queue_unscaling(gradient, gradient.values, queue);
  } else {
    gradient.values.mul_(gradient.multiplier);
  }
}

inline at::Tensor multiplied_in_fp32(const Gradient& gradient, Unscalings& queue) {
  const auto& [values, multiplier] = gradient;
  if (!fits_jobs(values)) {
    return values.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).mul_(multiplier);
  }
  at::Tensor result = at::empty_like(values, at::kFloat);
  queue_unscaling(gradient, result, queue);
  return result;
}

}  // namespace mezzo
