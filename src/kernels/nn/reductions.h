#pragma once

// Reductions whose results stay in fp32, for a formula to finish.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

enum class RowReduction : std::uint8_t {
  softmax,
  standardize,  // To a mean of 0 and a variance of 1.
  rescale,      // To a mean square of 1.
  mean,         // Leaves its one number at the start of the row.
};

// `to` gets the dense `rows` by `width`. Where the width is zero, a row still has one number.
void reduce_rows(RowReduction reduction, const Matrices& from, std::size_t rows, std::size_t width,
                 float epsilon, float* to);

// A pixel of an image that has its channels last.
struct Tap {
  std::size_t offset = 0;
  const float* weights = nullptr;  // One for each channel, for `weigh_pixels`.
};

// For each channel, over the taps: the largest, the sum divided by `count`, or the weighted sum.
struct Pixels {
  const void* data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::size_t channels = 0;
  std::span<const Tap> taps;
};
void largest_of_pixels(const Pixels& pixels, float* to);
void average_pixels(const Pixels& pixels, std::size_t count, float* to);
void weigh_pixels(const Pixels& pixels, float* to);

}  // namespace mezzo::kernels
