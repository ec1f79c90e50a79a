#pragma once

// What is kept of a tensor in order to judge its range, and to compare it with another run's.
//
// Note [Masks]
// A number of -2^26 or below stands for "minus very much", as in an attention mask. What a 16-bit
// format makes of it is no error, so it counts towards neither ranges nor distances. That holds
// where `has_masks` is true: among gradients, every number counts.

#include <array>
#include <cstdint>

#include "kernels/spans.h"

namespace mezzo {

struct Summary {
  static constexpr int kLowestExponent = -127;

  // How many finite magnitudes lie in [2^e, 2^(e+1)), from kLowestExponent up. Zeros are apart.
  std::array<std::int64_t, 255> exponents{};
  std::int64_t size = 0;
  std::int64_t zeros = 0;
  std::int64_t broken = 0;  // NaN and +inf.
  std::int64_t minus_infinities = 0;
  double largest = 0;
  // Sums with random signs, whose distance estimates the tensors' own within some 20%.
  std::array<double, 64> sketch{};

  [[nodiscard]] double norm() const;

  // The estimated relative L2 distance of this tensor, divided by `scale`, from `reference`.
  [[nodiscard]] double error_from(const Summary& reference, double scale) const;

  // The relative L2 error that the low end of `format` causes in this tensor times `scale`.
  [[nodiscard]] double underflow(Dtype format, double scale) const;
};

Summary summarize(kernels::ConstSpan values, bool has_masks, const kernels::Threads& threads);

// Exact sums of squares.
struct Distance {
  double difference = 0;
  double values = 0;
  double reference = 0;
};

// Between `values` divided by `scale`, and a reference of the same size.
Distance distance(kernels::ConstSpan values, double scale, kernels::ConstSpan reference,
                  bool has_masks, const kernels::Threads& threads);

}  // namespace mezzo
