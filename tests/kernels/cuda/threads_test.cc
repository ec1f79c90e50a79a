// All of the GPU's kernels but their launch and the sum over a block, which gpu_test.cc checks.

#include <gtest/gtest.h>

#include <random>

#include "../oracle.h"
#include "on_host.h"

namespace mezzo::kernels::cuda {
namespace {

ScaledGradient of_size(size_t size) { return {.values = {.size = size}}; }

double scan(const std::vector<float>& values) {
  const ScaledGradient gradient = {.values = reading(values)};
  return scan_on_host(std::span(&gradient, 1));
}

TEST(Batches, TheirBlocksCoverEachElementOnceAndInOrder) {
  std::mt19937 random(1);
  std::vector<ScaledGradient> gradients;
  std::vector<size_t> sizes;
  for (int i = 0; i < 3000; ++i) {
    const size_t size = (random() % 4 * kBlockSize<ScaledGradient>)+(random() % 3);
    gradients.push_back(of_size(size));
    if (size > 0) sizes.push_back(size);
  }
  std::vector<size_t> covered;
  for_each_batch(std::span(std::as_const(gradients)), [&](const Batch<ScaledGradient>& batch) {
    const size_t first = covered.size();
    covered.resize(first + batch.count);
    for (std::uint32_t block = 0; block < batch.blocks(); ++block) {
      const Share share = batch.share_of(block);
      ASSERT_EQ(share.begin, covered.at(first + share.job));
      ASSERT_GT(share.end, share.begin);
      covered[first + share.job] = share.end;
    }
  });
  EXPECT_EQ(covered, sizes);
}

TEST(Batches, ReachPastFourBillionElementsAndStayWithinAGrid) {
  const size_t size = (kBlockSize<ScaledGradient> << 30) + 5;
  int launches = 0;
  const std::vector gradients(2, of_size(size));
  for_each_batch(std::span(gradients), [&](const Batch<ScaledGradient>& batch) {
    ++launches;
    ASSERT_EQ(batch.blocks(), (1U << 30) + 1);
    EXPECT_EQ(batch.share_of(1U << 30).begin, size - 5);
    EXPECT_EQ(batch.share_of(1U << 30).end, size);
  });
  EXPECT_EQ(launches, 2);
}

TEST(GpuThreads, GiveTheBitsOfTheCpusKernels) {
  const SelfTest self_test(kSizes);
  const SelfTest::Outcome expected =
      self_test.run_on_host({.scan = [](auto all) { return kernels::scan_gradients(all, {}); },
                             .run = [](const Jobs& jobs) { kernels::run(jobs, {}); }});
  ASSERT_FALSE(expected.memory == self_test.memory());
  const SelfTest::Outcome actual = self_test.run_on_host(kernels_on_host());
  EXPECT_TRUE(actual.agrees_with(expected));
}

TEST(GpuThreads, FindOneBadValueInAnyPlace) {
  for (const float bad : {kInfinity, -kInfinity, kNan}) {
    for (const size_t place : {0, 3, 1024, 4095, 4096, 32767, 32768, 32770}) {
      std::vector<float> values(32771, 1);
      values[place] = bad;
      EXPECT_FALSE(std::isfinite(scan(values))) << place;
    }
  }
}

TEST(GpuThreads, TakeHugeButFiniteGradientsForNoOverflow) {
  EXPECT_EQ(scan(std::vector(40'000, 0x1p127F)), 0x1p254 * 40'000);
}

}  // namespace
}  // namespace mezzo::kernels::cuda
