#pragma once

// mezzo's kernels on a GPU, for any number of tensors in a few launches. All pointers are the
// current device's. They queue their work on `stream`, a cudaStream_t, without waiting or
// allocating, and throw std::runtime_error if a launch is refused.

#include <span>

#include "kernels/cuda/batches.h"

namespace mezzo::kernels::cuda {

// Leaves in `memory[0]` what `kernels::scan_gradients` returns, added in a fixed order. `memory`
// has room for `scan_memory(gradients)` doubles.
void scan_gradients(std::span<const ScaledGradient> gradients, double* memory, void* stream);

void launch(const Jobs& jobs, void* stream);

// Whether what is queued on `stream` goes into a CUDA graph.
bool is_capturing(void* stream);

}  // namespace mezzo::kernels::cuda
