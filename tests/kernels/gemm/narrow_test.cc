#include "kernels/gemm/narrow.h"

#include <vector>

#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(NarrowSums);

// fp16 has no number between 2,048 and 2,050, and a tie goes to the first.
TEST_P(NarrowSums, AProductStallsUnlessEnoughTermsAreAddedAtOnce) {
  constexpr size_t kRows = 5;
  constexpr size_t kDepth = 3001;
  const std::vector<float> left(kRows * kDepth, 1);
  const std::vector<float> panel(kDepth * kPanelWidth, 1);
  std::vector<float> results(kRows * kPanelWidth);
  multiply_in_fp16(left.data(), kRows, panel.data(), kDepth, 1, results.data());
  EXPECT_EQ(results, std::vector<float>(results.size(), 2048));
  multiply_in_fp16(left.data(), kRows, panel.data(), kDepth, 4, results.data());
  EXPECT_EQ(results, std::vector<float>(results.size(), 3000));
}

TEST_P(NarrowSums, LanesPutOffTheStallButNotTheOverflow) {
  const auto sum = [](size_t count, float term, size_t lanes) {
    std::vector<float> terms(count, term);
    return sum_in_fp16(terms, lanes);
  };
  EXPECT_EQ(sum(8192, 1, 1), 2048);
  EXPECT_EQ(sum(8192, 1, 64), 8192);
  EXPECT_EQ(sum(37, 1, 64), 37);
  EXPECT_EQ(sum(8192, 8, 64), std::numeric_limits<float>::infinity());
}

}  // namespace
}  // namespace mezzo::kernels
