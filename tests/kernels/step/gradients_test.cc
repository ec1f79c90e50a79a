#include "kernels/step/gradients.h"

#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Gradients);

double scan(ConstSpan values, double multiplier = 1, size_t threads = 1) {
  const ScaledGradient gradient = {.values = values, .multiplier = multiplier};
  return scan_gradients(std::span(&gradient, 1), real_threads(threads));
}

TEST_P(Gradients, TheScanSumsTheSquaresOfTheTrueGradients) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  for (const Dtype dtype : kNarrowTypes) {
    for (const size_t size : {size_t{0}, size_t{1}, size_t{37}, (3 * kChunkSize) + 5}) {
      Halves values(size);
      double expected = 0;
      for (std::uint16_t& bits : values) {
        bits = encode(100 * normal(random), dtype);
        expected += std::pow(decode(bits, dtype) / 8, 2);
      }
      const double actual = scan(reading(values, dtype), 0.125);
      EXPECT_NEAR(actual, expected, 1e-5 * expected);
      EXPECT_EQ(actual, scan(reading(values, dtype), 0.125, 3));
    }
  }
}

TEST(Clipping, BringsTheNormDownToItsLimitAndIsNegativeAfterAnOverflow) {
  const auto factor_for = [](double sum_of_squares, double max_norm) {
    float factor = 0;
    Clip{.sum_of_squares = &sum_of_squares, .max_norm = max_norm, .factor = &factor}.run();
    return factor;
  };
  EXPECT_NEAR(factor_for(16, 1), 0.25, 1e-6);
  EXPECT_EQ(factor_for(16, 5), 1);
  EXPECT_EQ(factor_for(0, INFINITY), 1);
  EXPECT_LT(factor_for(INFINITY, INFINITY), 0);
  EXPECT_LT(factor_for(NAN, 1), 0);
}

TEST_P(Gradients, UnscalingRoundsOnceInPlaceAndNeverIntoFp32) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  constexpr size_t kSize = kChunkSize + 5;
  for (const Dtype dtype : kNarrowTypes) {
    Halves values(kSize);
    for (std::uint16_t& bits : values) bits = encode(100 * normal(random), dtype);
    Halves narrow = values;
    std::vector<float> wide(kSize);
    const std::array<Unscaling, 2> jobs = {{
        {.gradient = {.values = reading(values, dtype), .multiplier = 0.375},
         .result = {.data = wide.data(), .size = kSize, .dtype = Dtype::fp32}},
        {.gradient = {.values = reading(narrow, dtype), .multiplier = 0.375},
         .result = {.data = narrow.data(), .size = kSize, .dtype = dtype}},
    }};
    unscale_gradients(jobs, real_threads(2));
    for (size_t i = 0; i < kSize; ++i) {
      const double exact = decode(values[i], dtype) * 0.375;
      ASSERT_EQ(wide[i], exact) << i;
      ASSERT_EQ(narrow[i], encode(exact, dtype)) << i;
    }
  }
}

TEST_P(Gradients, TheScanFindsOneBadValueInAnyPlace) {
  for (const float bad : {kInfinity, -kInfinity, kNan}) {
    for (size_t place = 0; place < 131; ++place) {
      std::vector<float> values(131, 1);
      values[place] = bad;
      ASSERT_FALSE(std::isfinite(scan(reading(values)))) << place;
    }
  }
  for (const Dtype dtype : kNarrowTypes) {
    for (const unsigned bits : {infinity_bits(dtype), infinity_bits(dtype) + 1}) {
      EXPECT_FALSE(
          std::isfinite(scan(reading(Halves(1, static_cast<std::uint16_t>(bits)), dtype))));
    }
  }
}

TEST_P(Gradients, HugeButFiniteGradientsAreNoOverflow) {
  const std::vector<float> values(kChunkSize, 0x1p127F);
  EXPECT_EQ(scan(reading(values)), 0x1p254 * kChunkSize);
}

TEST_P(Gradients, ASumWithACarryIsTheExactSumRoundedOnce) {
  for (const Dtype dtype : kNarrowTypes) {
    const Halves ones(19, encode(1, dtype));
    Halves sum(ones.size());
    Halves carry(ones.size(), encode(0x1p-20F, Dtype::bf16));
    for (int count = 1; count <= 10'000; ++count) {
      accumulate_gradient({.sum = writing(sum, dtype),
                           .carry = carry.data(),
                           .addend = ones.data(),
                           .has_carry = count > 1},
                          {});
      ASSERT_EQ(sum, Halves(ones.size(), encode(count, dtype))) << count;
    }
  }
}

TEST_P(Gradients, ASumThatWasZeroedFromOutsideDropsItsCarry) {
  Halves sum = {0};
  Halves carry = {encode(3, Dtype::bf16)};
  const Halves one = {encode(1, Dtype::bf16)};
  accumulate_gradient(
      {.sum = writing(sum, Dtype::bf16), .carry = carry.data(), .addend = one.data()}, {});
  EXPECT_EQ(sum, one);
}

}  // namespace
}  // namespace mezzo::kernels
