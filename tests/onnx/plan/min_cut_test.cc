#include "onnx/plan/min_cut.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace mezzo::onnx {
namespace {

constexpr std::int32_t kSize = 10;
constexpr std::int32_t kSink = 0;
constexpr std::int32_t kSource = 1;

// A side is a set of numbers, one for each bit.
std::int64_t cost_of(unsigned side, const std::vector<Net>& nets) {
  std::int64_t cost = 0;
  for (const Net& net : nets) {
    const auto inside = std::ranges::count_if(
        net.members, [&](std::int32_t member) { return ((side >> member) & 1U) != 0; });
    if (inside != 0 && inside != std::ssize(net.members)) cost += net.cost;
  }
  return cost;
}

TEST(MinCut, IsTheCheapestAndOfThoseTheSmallest) {
  std::mt19937 random(1);
  std::vector<std::int32_t> all(kSize);
  std::iota(all.begin(), all.end(), 0);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Net> nets(random() % 14);
    for (Net& net : nets) {
      std::ranges::shuffle(all, random);
      net.members.assign(all.begin(), all.begin() + static_cast<int>(2 + (random() % 3)));
      net.cost = static_cast<std::int64_t>(1 + (random() % 4));
    }
    // The cheapest sides are closed under intersection, so the least as a number is the smallest.
    unsigned best = 1U << kSource;
    for (unsigned side = best; side < (1U << kSize); side += 4) {
      if (cost_of(side, nets) < cost_of(best, nets)) best = side;
    }
    const std::vector<bool> found = min_cut(kSize, nets, kSource, kSink);
    for (std::int32_t i = 0; i < kSize; ++i) ASSERT_EQ(found[i], ((best >> i) & 1U) != 0) << trial;
  }
}

}  // namespace
}  // namespace mezzo::onnx
