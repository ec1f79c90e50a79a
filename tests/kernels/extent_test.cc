#include "kernels/extent.h"

#include <vector>

#include "oracle.h"
#include "targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Extents);

Extent extent(const std::vector<float>& values) {
  return extent_of({.data = values.data(), .size = values.size()});
}

TEST_P(Extents, CoverOnlyFiniteNumbersAndNothingPastTheEnd) {
  for (const size_t size : {size_t{5}, size_t{37}, kChunkSize + 3}) {
    std::vector<float> values(size, 2);
    values[0] = kNan;
    values[1] = -kInfinity;
    values[2] = 0.5;
    values.back() = 3;
    const Extent found = extent(values);
    EXPECT_EQ(found.lowest, 0.5);
    EXPECT_EQ(found.highest, 3);
    EXPECT_EQ(found.finite, size - 2);
    EXPECT_EQ(found.not_finite, 2);
    EXPECT_DOUBLE_EQ(found.sum_of_squares, (4.0 * static_cast<double>(size - 4)) + 9.25);
  }
}

TEST_P(Extents, TheSmallestMagnitudeIsNotZero) {
  EXPECT_EQ(extent({0, -0.25, 4}).smallest, 0.25);
  EXPECT_EQ(largest_magnitude(extent({1, -7})), 7);
  EXPECT_EQ(largest_magnitude(extent({kInfinity})), 0);
  EXPECT_EQ(largest_magnitude(extent({})), 0);
}

TEST_P(Extents, SquaresMayLeaveTheRangeOfFloats) {
  EXPECT_DOUBLE_EQ(extent({0x1p127F, -0x1p127F}).sum_of_squares, 0x1p255);
  EXPECT_DOUBLE_EQ(extent({0x1p-120F}).sum_of_squares, 0x1p-240);
}

}  // namespace
}  // namespace mezzo::kernels
