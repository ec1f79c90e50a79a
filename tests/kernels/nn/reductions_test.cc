#include "kernels/nn/reductions.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::IsNan;

MEZZO_ON_EVERY_TARGET(Reductions);

constexpr float kEpsilon = 0.01F;

std::vector<float> reduced(RowReduction reduction, const std::vector<float>& row) {
  std::vector<float> result(row.size());
  reduce_rows(reduction, {.data = row.data(), .column_stride = 1}, 1, row.size(), kEpsilon,
              result.data());
  return result;
}

TEST_P(Reductions, RowsFollowTheFormulas) {
  std::mt19937 random(4);
  for (const size_t width : {1, 3, 16, 37, 700}) {
    std::vector<float> row(width);
    for (float& value : row) value = 100 + (static_cast<float>(random() % 1000) / 100);
    const auto mean_of = [&](const auto& function) {
      return std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), function) /
             static_cast<double>(width);
    };
    const auto expect = [&](RowReduction reduction, double tolerance, const auto& function) {
      std::vector<float> expected(width);
      std::ranges::transform(row, expected.begin(), function);
      EXPECT_THAT(reduced(reduction, row), testing::Pointwise(FloatNear(tolerance), expected));
    };
    const double mean = mean_of([](double x) { return x; });
    const double square = mean_of([](double x) { return x * x; });
    const double powers =
        mean_of([](double x) { return std::exp(x); }) * static_cast<double>(width);
    EXPECT_NEAR(reduced(RowReduction::mean, row)[0], mean, 1e-4);
    expect(RowReduction::softmax, 1e-6, [&](double x) { return std::exp(x) / powers; });
    expect(RowReduction::rescale, 1e-6, [&](double x) { return x / std::sqrt(square + kEpsilon); });
    expect(RowReduction::standardize, 2e-5,
           [&](double x) { return (x - mean) / std::sqrt(square - (mean * mean) + kEpsilon); });
  }
}

TEST_P(Reductions, SoftmaxTakesMasksAndPassesNanOn) {
  EXPECT_THAT(reduced(RowReduction::softmax, {-kInfinity, 5, -3e38F}), ElementsAre(0, 1, 0));
  EXPECT_THAT(reduced(RowReduction::softmax, {-kInfinity, -kInfinity}), Each(IsNan()));
  EXPECT_THAT(reduced(RowReduction::softmax, {1, kNan, 2}), Each(IsNan()));
}

TEST_P(Reductions, PixelsAreFoldedChannelByChannel) {
  constexpr size_t kChannels = 19;
  std::vector<float> image(3 * kChannels);
  std::iota(image.begin(), image.end(), -50.0F);
  const std::array taps = {Tap{.offset = 2 * kChannels, .weights = image.data()},
                           Tap{.offset = 0, .weights = &image[kChannels]}};
  const Pixels pixels = {.data = image.data(), .channels = kChannels, .taps = taps};
  std::array<std::array<float, kChannels>, 3> results = {};
  largest_of_pixels(pixels, results[0].data());
  average_pixels(pixels, 4, results[1].data());
  weigh_pixels(pixels, results[2].data());
  for (size_t i = 0; i < kChannels; ++i) {
    const float first = image[i];
    const float last = image[i + (2 * kChannels)];
    EXPECT_EQ(results[0][i], last);
    EXPECT_EQ(results[1][i], (first + last) / 4);
    EXPECT_EQ(results[2][i], first * (last + image[i + kChannels]));
  }
}

}  // namespace
}  // namespace mezzo::kernels
