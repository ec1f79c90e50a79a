#pragma once

// The first pass of a step, which reads the gradients for overflow and norm.

#include <string>

#include "torch/step/parameter.h"

namespace mezzo {

// Of the true gradients in this process. It is finite exactly if none has overflowed. It is a
// double without dimensions, on the gradients' device if they have one and the same.
at::Tensor sum_of_squares(const Parameters& parameters);

// The rest wait for the device.

// For clipping before a step. A gradient that was set by hand counts as a true one.
double gradient_norm(const Parameters& parameters);

bool has_overflowed(const Parameters& parameters);

// For a message: how many have overflowed, and the first few names.
std::string name_overflowed(const Parameters& parameters);

// Throws TrainingError while a CUDA graph is being captured.
void refuse_capture(const Parameters& parameters);

}  // namespace mezzo
