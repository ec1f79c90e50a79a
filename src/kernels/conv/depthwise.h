#pragma once

// Convolutions with one filter for each channel. They do so little arithmetic that a cast of the
// images would cost as much again.

#include <cstddef>

#include "kernels/conv/images.h"
#include "kernels/spans.h"

namespace mezzo::kernels {

// How a filter moves along one axis.
struct Slide {
  std::size_t taps = 1;
  std::size_t stride = 1;
  std::size_t padding = 0;
  std::size_t dilation = 1;
};

struct Depthwise {
  Slide down;
  Slide across;
  ConstSpan filters;  // Dense, as [channel][down][across].
};

// `bias` may be null.
void depthwise(const Depthwise& convolution, const Images& input, const float* bias,
               const WrittenImages& output, const Threads& threads);

void depthwise_input_gradient(const Depthwise& convolution, const Images& gradient,
                              const WrittenImages& result, const Threads& threads);

void depthwise_filter_gradient(const Depthwise& convolution, const Images& input,
                               const Images& gradient, float* result, const Threads& threads);

}  // namespace mezzo::kernels
