#pragma once

#include <cstddef>
#include <limits>

#include "kernels/spans.h"

namespace mezzo::kernels {

// Where the finite numbers of an array lie. `lowest` is above `highest` if there are none.
struct Extent {
  double lowest = std::numeric_limits<double>::infinity();
  double highest = -std::numeric_limits<double>::infinity();
  double smallest = std::numeric_limits<double>::infinity();  // The least magnitude but zero.
  double sum_of_squares = 0;
  std::size_t finite = 0;
  std::size_t not_finite = 0;
};

Extent extent_of(ConstSpan values);
Extent merged(const Extent& a, const Extent& b);

// 0 if nothing is finite.
double largest_magnitude(const Extent& extent);

}  // namespace mezzo::kernels
