#pragma once

// Sums as a kernel computes them that has nothing wider than fp16. Numbers come and go as floats.

#include <cstddef>
#include <span>

namespace mezzo::kernels {

inline constexpr std::size_t kPanelWidth = 32;

// Multiplies `rows` rows of `depth` numbers by a panel of `depth` rows of kPanelWidth numbers, and
// writes `rows` rows of kPanelWidth results. Each sum is rounded after every `step` terms.
void multiply_in_fp16(const float* left, std::size_t rows, const float* panel, std::size_t depth,
                      std::size_t step, float* results);

// Deals the terms out to `lanes` sums, which are then added in pairs. Every addition is rounded.
// `lanes` is a power of two, and `terms` is overwritten.
float sum_in_fp16(std::span<float> terms, std::size_t lanes);

float round_to_fp16(float value);

}  // namespace mezzo::kernels
