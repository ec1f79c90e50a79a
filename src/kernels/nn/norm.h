#pragma once

#include <cstddef>

#include "kernels/spans.h"

namespace mezzo::kernels {

// A layer norm over dense rows, or without `centers` an RMS norm.
struct Norm {
  ConstSpan input;
  std::size_t width = 1;
  const float* weight = nullptr;  // Either may be null.
  const float* bias = nullptr;
  float epsilon = 0;
  bool centers = true;
};

// `output` has the type of the input.
void normalize(const Norm& norm, void* output, const Threads& threads);

// The first has the type of the input.
struct NormGradients {
  void* input;
  float* weight;
  float* bias;
};

// Finds each row's statistics again, which costs less than a second look at memory. `gradient` has
// the type of the input.
void normalize_backward(const Norm& norm, const void* gradient, const NormGradients& results,
                        const Threads& threads);

}  // namespace mezzo::kernels
