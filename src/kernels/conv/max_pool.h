#pragma once

// Max-pooling of images that lie channel after channel, where PyTorch takes one number at a time.

#include <cstdint>

#include "kernels/conv/filters.h"
#include "kernels/conv/images.h"

namespace mezzo::kernels {

// Without dilation, and with at most 256 taps.
struct MaxPool {
  Slide down;
  Slide across;
};

// `taps` is like `output`, and gets each window's first largest tap, or its last NaN.
void max_pool(const MaxPool& pool, const Images& input, const WrittenImages& output,
              std::uint8_t* taps, const Threads& threads);

// Sums in fp32.
void max_pool_backward(const MaxPool& pool, const Images& gradient, const std::uint8_t* taps,
                       const WrittenImages& result, const Threads& threads);

}  // namespace mezzo::kernels
