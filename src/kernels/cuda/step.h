#pragma once

// The passes of a step on a GPU, for any number of tensors in a few launches. All pointers are
// the current device's. They queue their work on `stream`, a cudaStream_t, without waiting or
// allocating, and throw std::runtime_error if a launch is refused.

#include <cstddef>
#include <span>

#include "kernels/update.h"

namespace mezzo::kernels::cuda {

// The number of doubles that the scan works in.
std::size_t scan_memory(std::span<const ScaledGradient> gradients);

// Leaves in `memory[0]` what `kernels::scan_gradients` returns, added in a fixed order.
void scan_gradients(std::span<const ScaledGradient> gradients, double* memory, void* stream);

void unscale_gradients(std::span<const Unscaling> jobs, void* stream);

void apply_updates(std::span<const Update> updates, void* stream);

}  // namespace mezzo::kernels::cuda
