#include "kernels/step/weights.h"

#include <bit>
#include <numeric>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Masters);

TEST_P(Masters, EveryFloatComesBackFromABf16WeightAndItsRemainder) {
  std::vector<float> values;
  for (std::uint32_t top = 0; top <= 0xFFFF; ++top) {
    for (const std::uint32_t rest : {0U, 1U, 0x1234U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      values.push_back(std::bit_cast<float>((top << 16) + rest));
    }
  }
  Halves visible(values.size());
  Halves remainders(values.size());
  const Weights weights = {.visible = writing(visible, Dtype::bf16), .master = remainders.data()};
  std::vector<float> back(values.size());
  copy_master({.weights = weights, .values = values.data(), .direction = MasterCopy::write},
              real_threads(2));
  copy_master({.weights = weights, .values = back.data()}, real_threads(2));
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) {
      ASSERT_TRUE(std::isnan(back[i]) && std::isnan(decode(visible[i], Dtype::bf16)));
      continue;
    }
    const auto bits = std::bit_cast<std::uint32_t>(values[i]);
    ASSERT_EQ(std::bit_cast<std::uint32_t>(back[i]), bits);
    if ((bits & 0xFFFFU) != 0x8000) {
      ASSERT_EQ(visible[i], encode(values[i], Dtype::bf16)) << values[i];
    }
  }
}

TEST_P(Masters, AnyFiniteBf16WeightWinsOverAStaleRemainder) {
  Halves visible(65536);
  std::iota(visible.begin(), visible.end(), 0);
  for (const int remainder : {-32768, -1, 1, 32767}) {
    std::vector<std::int16_t> remainders(visible.size(), static_cast<std::int16_t>(remainder));
    std::vector<float> masters(visible.size());
    copy_master({.weights = {.visible = writing(visible, Dtype::bf16), .master = remainders.data()},
                 .values = masters.data()},
                {});
    for (const unsigned bits : visible) {
      const unsigned size = bits & 0x7FFFU;
      if (size >= infinity_bits(Dtype::bf16)) continue;
      const double step = magnitude(size + 1, Dtype::bf16) - magnitude(size, Dtype::bf16);
      ASSERT_LE(std::abs(masters[bits] - decode(bits, Dtype::bf16)), step / 2) << bits;
    }
  }
}

TEST_P(Masters, AnFp16MasterCountsOnlyWhereItStillRoundsToTheWeight) {
  Halves visible = {encode(1, Dtype::fp16), encode(2, Dtype::fp16), 0};
  std::vector<float> masters = {1.0001F, 1.0001F, kNan};
  std::vector<float> values(3);
  copy_master({.weights = {.visible = writing(visible, Dtype::fp16), .master = masters.data()},
               .values = values.data()},
              {});
  EXPECT_EQ(values, (std::vector<float>{1.0001F, 2, 0}));
}

Halves dithered(float value, Dtype dtype, std::uint32_t key, size_t threads = 1) {
  std::vector<float> values(200'001, value);
  Halves result(values.size());
  copy_master({.weights = {.visible = writing(result, dtype)},
               .values = values.data(),
               .direction = MasterCopy::write,
               .noise_key = key},
              real_threads(threads));
  return result;
}

TEST_P(Masters, RandomRoundingPicksANeighbourWithoutBias) {
  for (const Dtype dtype : kNarrowTypes) {
    for (const unsigned below : {0x0003U, 0x3BFFU, 0x3C00U, 0xBF80U}) {
      for (const double share : {0.0, 0.03125, 0.75}) {
        const double value = std::lerp(decode(below, dtype), decode(below + 1, dtype), share);
        const Halves result = dithered(static_cast<float>(value), dtype, noise_key(below, 0));
        const auto ups = static_cast<double>(std::ranges::count(result, below + 1));
        const auto count = static_cast<double>(result.size());
        EXPECT_EQ(static_cast<double>(std::ranges::count(result, below)) + ups, count);
        EXPECT_NEAR(ups / count, share, 5 * std::sqrt(share * (1 - share) / count));
      }
    }
  }
}

TEST_P(Masters, RandomRoundingDependsOnTheKeyAndNotOnTheThreads) {
  const float tie = 1 + 0x1p-8F;
  const Halves first = dithered(tie, Dtype::bf16, noise_key(1, 0));
  EXPECT_EQ(first, dithered(tie, Dtype::bf16, noise_key(1, 0), 3));
  for (const std::uint32_t key : {noise_key(2, 0), noise_key(1, 1)}) {
    const Halves other = dithered(tie, Dtype::bf16, key);
    const double same = std::inner_product(first.begin(), first.end(), other.begin(), 0.0,
                                           std::plus(), std::equal_to());
    EXPECT_NEAR(same / static_cast<double>(first.size()), 0.5, 0.01);
  }
}

}  // namespace
}  // namespace mezzo::kernels
