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

std::vector<float> reduced(Normalization reduction, const std::vector<float>& row) {
  std::vector<float> result(row.size());
  normalize_rows(
      reduction,
      {.from = {.data = row.data()}, .rows = 1, .columns = row.size(), .to = result.data()},
      kEpsilon);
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
    const auto expect = [&](Normalization reduction, double tolerance, const auto& function) {
      std::vector<float> expected(width);
      std::ranges::transform(row, expected.begin(), function);
      EXPECT_THAT(reduced(reduction, row), testing::Pointwise(FloatNear(tolerance), expected));
    };
    const double mean = mean_of([](double x) { return x; });
    const double square = mean_of([](double x) { return x * x; });
    const double powers =
        mean_of([](double x) { return std::exp(x); }) * static_cast<double>(width);
    expect(Normalization::softmax, 1e-6, [&](double x) { return std::exp(x) / powers; });
    expect(Normalization::rescale, 1e-6,
           [&](double x) { return x / std::sqrt(square + kEpsilon); });
    expect(Normalization::standardize, 2e-5,
           [&](double x) { return (x - mean) / std::sqrt(square - (mean * mean) + kEpsilon); });
  }
}

TEST_P(Reductions, SoftmaxTakesMasksAndPassesNanOn) {
  EXPECT_THAT(reduced(Normalization::softmax, {-kInfinity, 5, -3e38F}), ElementsAre(0, 1, 0));
  EXPECT_THAT(reduced(Normalization::softmax, {-kInfinity, -kInfinity}), Each(IsNan()));
  EXPECT_THAT(reduced(Normalization::softmax, {1, kNan, 2}), Each(IsNan()));
}

float folded(Reduction reduction, float total, float x, float center) {
  if (reduction == Reduction::sum) return total + x;
  if (reduction == Reduction::sum_of_squares) return total + ((x - center) * (x - center));
  return std::isnan(x) || (reduction == Reduction::max ? x > total : x < total) ? x : total;
}

TEST_P(Reductions, ColumnsOfSmallWholeNumbersFoldExactlyInEitherLayout) {
  std::mt19937 random(9);
  for (size_t trial = 0; trial < 200; ++trial) {
    const auto reduction = static_cast<Reduction>(trial % 4);
    const size_t depth = random() % 90;
    const size_t columns = 1 + (random() % 40);
    std::vector<float> numbers((depth + 1) * columns);
    for (float& x : numbers)
      x = random() % 500 == 0 ? kNan : static_cast<float>(random() % 99) - 50;
    const float* centers = &numbers[depth * columns];
    const Matrices from = trial % 8 < 4 ? dense_matrix(numbers.data(), columns)
                                        : dense_matrix(numbers.data(), depth).transposed();
    std::vector<float> expected(columns,
                                std::array{0.0F, 0.0F, -kInfinity, kInfinity}.at(trial % 4));
    for (size_t i = 0; i < depth * columns; ++i) {
      const size_t column = i % columns;
      expected[column] = folded(reduction, expected[column],
                                numbers[from.offset(0, i / columns, column)], centers[column]);
    }
    std::vector<float> actual(columns);
    reduce_columns(reduction, from, depth, columns, centers, actual.data());
    ASSERT_THAT(actual, testing::Pointwise(testing::NanSensitiveFloatEq(), expected)) << trial;
  }
}

TEST_P(Reductions, RowsAreBlendedByTheirWeights) {
  constexpr size_t kColumns = 19;
  std::vector<float> rows(3 * kColumns);
  std::iota(rows.begin(), rows.end(), -50.0F);
  std::array<float, kColumns> blend = {};
  blend_rows(dense_matrix(rows.data(), kColumns), std::array<size_t, 2>{2, 0},
             std::array{0.25F, 3.0F}.data(), kColumns, blend.data());
  for (size_t i = 0; i < kColumns; ++i)
    EXPECT_EQ(blend[i], (rows[i + (2 * kColumns)] / 4) + (3 * rows[i]));
}

}  // namespace
}  // namespace mezzo::kernels
