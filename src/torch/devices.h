#pragma once

// The kernels of the step, on whichever device a tensor is.

#include <ATen/core/Tensor.h>

#include "kernels/trial.h"

namespace mezzo {

// Like `fits_span`, but also on a GPU, if this build has kernels for it and they pass their trial.
bool fits_step(const at::Tensor& tensor);

// For the device of a tensor that fits. On a GPU they use torch's current stream, and the scan
// waits for its result.
kernels::StepKernels step_kernels(at::Device device);

// The scan that does not wait: its result is a double without dimensions, on the device.
at::Tensor queue_scan(at::Device device, std::span<const kernels::ScaledGradient> gradients);

// Whether `candidates` give on `device` what the CPU's kernels give. Warns if they do not.
bool passes_trial(at::Device device, const kernels::StepKernels& candidates);

}  // namespace mezzo
