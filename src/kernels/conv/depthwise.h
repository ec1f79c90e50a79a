#pragma once

// Convolutions with one filter for each channel. They do so little arithmetic that a cast of the
// images would cost as much again.

#include "kernels/conv/filters.h"
#include "kernels/conv/images.h"

namespace mezzo::kernels {

// `bias` may be null.
void depthwise(const Filters& filters, const Images& input, const float* bias,
               const WrittenImages& output, const Threads& threads);

void depthwise_input_gradient(const Filters& filters, const Images& gradient,
                              const WrittenImages& result, const Threads& threads);

void depthwise_filter_gradient(const Filters& filters, const Images& input, const Images& gradient,
                               float* result, const Threads& threads);

}  // namespace mezzo::kernels
