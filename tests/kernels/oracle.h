#pragma once

// The 16-bit formats by their definition, in double precision.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/spans.h"

namespace mezzo::kernels {

using Halves = std::vector<std::uint16_t>;

inline constexpr std::array kNarrowTypes = {Dtype::bf16, Dtype::fp16};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

constexpr int fraction_bits(Dtype dtype) { return dtype == Dtype::fp16 ? 10 : 7; }
constexpr int bias(Dtype dtype) { return dtype == Dtype::fp16 ? 15 : 127; }
constexpr unsigned infinity_bits(Dtype dtype) { return dtype == Dtype::fp16 ? 0x7C00 : 0x7F80; }

// With infinity's pattern read as the next power of two.
inline double magnitude(unsigned bits, Dtype dtype) {
  const int exponent = static_cast<int>(bits >> fraction_bits(dtype));
  const unsigned one = 1U << fraction_bits(dtype);
  return std::ldexp((bits % one) + (exponent == 0 ? 0 : one),
                    std::max(exponent, 1) - bias(dtype) - fraction_bits(dtype));
}

inline double decode(unsigned bits, Dtype dtype) {
  const unsigned rest = bits & 0x7FFFU;
  if (rest > infinity_bits(dtype)) return std::numeric_limits<double>::quiet_NaN();
  const double value = rest == infinity_bits(dtype) ? std::numeric_limits<double>::infinity()
                                                    : magnitude(rest, dtype);
  return bits >= 0x8000 ? -value : value;
}

// The nearest pattern, by bisection; the even one of two.
inline std::uint16_t encode(double value, Dtype dtype) {
  unsigned low = 0;
  unsigned high = infinity_bits(dtype);
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    (magnitude(middle, dtype) <= std::abs(value) ? low : high) = middle;
  }
  const double tie = (magnitude(low, dtype) + magnitude(high, dtype)) / 2;
  const bool up = std::abs(value) > tie || (std::abs(value) == tie && high % 2 == 0);
  return static_cast<std::uint16_t>((up ? high : low) + (std::signbit(value) ? 0x8000 : 0));
}

template <class T>
ConstSpan reading(const std::vector<T>& values, Dtype dtype = Dtype::fp32) {
  return {.data = values.data(), .size = values.size(), .dtype = dtype};
}

template <class T>
Span writing(std::vector<T>& values, Dtype dtype = Dtype::fp32) {
  return {.data = values.data(), .size = values.size(), .dtype = dtype};
}

}  // namespace mezzo::kernels
