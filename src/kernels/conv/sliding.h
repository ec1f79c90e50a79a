#pragma once

// Depthwise convolutions and pools, over images that have their channels last.

#include <cstddef>
#include <cstdint>
#include <span>

#include "mezzo/dtype.h"

namespace mezzo::kernels {

enum class Folding : std::uint8_t { weighted_sum, sum, max };

// One line of the input that a window covers. Offsets count elements.
struct WindowLine {
  std::size_t input = 0;
  std::size_t weights = 0;
};

// Some pixels of one line of the result. Taps that fall outside a line are left out.
struct Slider {
  Folding folding = Folding::weighted_sum;
  const void* input = nullptr;
  Dtype dtype = Dtype::bf16;  // Or fp32.
  std::span<const WindowLine> lines;
  std::size_t pixel_stride = 0;
  std::int64_t width = 0;  // Of a line.
  std::int64_t start = 0;  // Where in it the first pixel's first tap is, which may be before it.
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  const float* weights = nullptr;
  std::size_t tap_stride = 0;
  std::size_t pixels = 0;
  std::size_t channels = 0;
  float* to = nullptr;  // Has room for the pixels in eights, and the channels in sixteens.
  std::size_t pitch = 0;
};

void slide(const Slider& slider);

}  // namespace mezzo::kernels
