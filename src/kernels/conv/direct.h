#pragma once

// Convolutions without groups, of bf16 images that have their channels first, on the GEMM's tile
// kernel. No image changes its layout, and each result is rounded once. See Note [Bands].

#include "kernels/conv/filters.h"
#include "kernels/conv/images.h"

namespace mezzo::kernels {

// `bias` may be null.
void convolve(const Filters& filters, const Images& input, const float* bias,
              const WrittenImages& output, const Threads& threads);

// From the output's side to the input's, which also gives the input's gradient.
void convolve_transposed(const Filters& filters, const Images& output, const float* bias,
                         const WrittenImages& input, const Threads& threads);

// `result` is in bf16. The weights themselves are not read.
void filter_gradient(const Filters& filters, const Images& input, const Images& gradient,
                     void* result, const Threads& threads);

}  // namespace mezzo::kernels
