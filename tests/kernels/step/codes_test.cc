// Moments in 8 bits on every SIMD target, against the formula of their levels.

#include "kernels/step/codes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "../targets.h"
#include "kernels/step/update.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(MomentCodes);

// Each array has one element to spare, which must stay as it is.
struct Coded {
  static constexpr std::uint8_t kSpare = 77;

  Coded(const std::vector<float>& values, bool of_squares)
      : bytes(values.size() + 1, kSpare),
        scales(divide_up(values.size(), kCodesPerScale) + 1, kSpare),
        of_squares(of_squares) {
    encode(values.data(), codes(), values.size(), of_squares, {});
  }

  Codes codes() { return {.bytes = bytes.data(), .scales = scales.data()}; }

  std::vector<float> values() {
    std::vector<float> result(bytes.size() - 1);
    decode(codes(), result.data(), result.size(), of_squares, {});
    return result;
  }

  std::vector<std::uint8_t> bytes;
  std::vector<float> scales;
  bool of_squares;
};

// Over 14 octaves below `largest`.
std::vector<float> spread(size_t size, float largest, bool with_signs) {
  std::mt19937 random(size);
  std::vector<float> values(size);
  for (float& value : values) {
    value = largest * std::exp2(-std::uniform_real_distribution<float>(0, 14)(random));
    if (with_signs && random() % 2 == 0) value = -value;
  }
  return values;
}

TEST_P(MomentCodes, EachCodeHasTheValueOfAFloatWithThreeBitsOfMantissa) {
  for (const bool of_squares : {false, true}) {
    Coded coded(std::vector<float>(256), of_squares);
    std::iota(coded.bytes.begin(), coded.bytes.end(), 0);
    coded.scales = {3, 5};
    const std::vector<float> values = coded.values();
    const int top = of_squares ? 255 : 127;
    for (int code = 0; code < 256; ++code) {
      const int level = code % (top + 1);
      const double share =
          std::ldexp(1 + ((level + 1) % 8 / 8.0), ((level + 1) / 8) - ((top + 1) / 8));
      const double expected = (level == 0 && !of_squares ? 0 : share) * (code < 128 ? 3 : 5);
      EXPECT_EQ(values[code], code > top ? -expected : expected) << code;
    }
  }
}

TEST_P(MomentCodes, AnySizeAndMagnitudeComesBackWithinHalfALevelAndThenStays) {
  for (const size_t size : {0, 1, 3, 127, 128, 129, 1001, 65536 + 131}) {
    for (const float largest : {1e-22F, 1e-14F, 0.3F, 1e30F}) {
      for (const bool of_squares : {false, true}) {
        const std::vector<float> values = spread(size, largest, !of_squares);
        Coded coded(values, of_squares);
        const std::vector<float> rounded = coded.values();
        EXPECT_TRUE(std::ranges::equal(rounded, values, [](float actual, float expected) {
          return std::abs(actual - expected) <= std::abs(expected) / 16;
        }));
        EXPECT_EQ(Coded(rounded, of_squares).values(), rounded);
        EXPECT_EQ(coded.bytes.back(), Coded::kSpare);
        EXPECT_EQ(coded.scales.back(), Coded::kSpare);
      }
    }
  }
}

TEST_P(MomentCodes, BelowTheRangeASquareGrowsAndASignedMomentVanishes) {
  const std::vector<float> values = {1, 1e-12F, std::numeric_limits<float>::denorm_min(), 0};
  const float lowest = 1.125F * 0x1p-32F;
  EXPECT_EQ(Coded(values, true).values(), (std::vector<float>{1, lowest, lowest, lowest}));
  EXPECT_EQ(Coded(values, false).values(), (std::vector<float>{1, 0, 0, 0}));
}

TEST_P(MomentCodes, NeitherZerosNorTheEndsOfFp32GiveANan) {
  EXPECT_EQ(Coded({0, 0}, false).values(), (std::vector<float>{0, 0}));
  for (const float extreme : {1e-44F, 3e38F, INFINITY}) {
    const std::vector<float> values = Coded({extreme, 0}, true).values();
    EXPECT_TRUE(std::isnormal(values[0])) << extreme;
    EXPECT_TRUE(std::isnormal(values[1])) << extreme;
    EXPECT_EQ(Coded({-extreme, 0}, false).values()[1], 0);
  }
}

// The first element holds each block's scale still, and the others fall by 1% of a level in a step.
TEST_P(MomentCodes, ASecondMomentDecaysOnAverageByStepsFarBelowALevel) {
  constexpr size_t kSize = (64 * kCodesPerScale) - 5;
  constexpr int kSteps = 700;
  std::vector<float> weights(kSize);
  std::vector<float> gradients(kSize);
  for (size_t i = 0; i < kSize; i += kCodesPerScale) gradients[i] = 1e-7F;
  Coded first(weights, false);
  Coded second(std::vector(kSize, 1e-14F), true);
  for (int step = 1; step <= kSteps; ++step) {
    const Update update = {.rule = Adam{},
                           .weights = {.visible = {.data = weights.data(), .size = kSize}},
                           .gradient = {.values = {.data = gradients.data(), .size = kSize}},
                           .moments = {first.bytes.data(), second.bytes.data()},
                           .moment_type = StateDtype::int8,
                           .scales = {first.scales.data(), second.scales.data()},
                           .step = step,
                           .noise_key = noise_key(step, 0)};
    apply_updates(std::span(&update, 1), {});
  }
  const std::vector<float> squares = second.values();
  const double mean =
      (std::accumulate(squares.begin(), squares.end(), 0.0) - 64e-14) / (kSize - 64);
  EXPECT_NEAR(mean / 1e-14, std::pow(0.999, kSteps), 0.005);
  EXPECT_EQ(second.bytes.back(), Coded::kSpare);
  EXPECT_EQ(second.scales.back(), Coded::kSpare);
}

}  // namespace
}  // namespace mezzo::kernels
