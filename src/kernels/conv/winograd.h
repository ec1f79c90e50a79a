#pragma once

// Convolutions with a 3 by 3 filter and a stride of 1, by Winograd's F(2x2, 3x3): 16 products for
// each 2 by 2 tile of the output in place of 36 (Lavin and Gray, 2016). Larger tiles would save
// more, but in this one an output depends only on the inputs under its filter, and the transforms
// only add and halve, so it is about as exact as the plain sum. Where that is infinite, this may be
// NaN.

#include <cstddef>

#include "kernels/conv/images.h"
#include "kernels/spans.h"

namespace mezzo::kernels {

struct Padding {
  std::size_t rows = 0;  // Each is at most 2.
  std::size_t columns = 0;
};

// `filters` are dense, as [output channel][input channel][3][3]. `bias` may be null.
void winograd(const Images& input, ConstSpan filters, const float* bias, Padding padding,
              const WrittenImages& output, const Threads& threads);

void winograd_input_gradient(const Images& gradient, ConstSpan filters, Padding padding,
                             const WrittenImages& result, const Threads& threads);

void winograd_filter_gradient(const Images& input, const Images& gradient, Padding padding,
                              float* result, const Threads& threads);

}  // namespace mezzo::kernels
