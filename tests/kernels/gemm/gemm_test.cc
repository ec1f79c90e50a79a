#include "kernels/gemm/gemm.h"

#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Multiply);

enum class Layout : std::uint8_t { rows, columns, gaps, one_row };

// Small whole numbers, so that every sum is exact in fp32 and the result has one right value.
class Operand {
 public:
  Operand(size_t batch, size_t rows, size_t columns, Layout layout, Dtype dtype,
          std::mt19937& random) {
    const std::array<std::pair<size_t, size_t>, 4> strides = {
        {{columns, 1}, {1, rows}, {(2 * columns) + 3, 2}, {0, 1}}};
    const auto [row_stride, column_stride] = strides.at(static_cast<size_t>(layout));
    const size_t size = (rows * row_stride) + (columns * column_stride);
    values_.resize(batch * size);
    std::uniform_int_distribution<int> digits(0, 8);
    Halves codes;
    for (int digit = 0; digit <= 8; ++digit) codes.push_back(encode(digit - 4, dtype));
    for (float& value : values_) {
      const int digit = digits(random);
      value = static_cast<float>(digit - 4);
      halves_.push_back(codes[digit]);
    }
    view_ = {.data = dtype == Dtype::fp32 ? static_cast<void*>(values_.data()) : halves_.data(),
             .dtype = dtype,
             .batch_stride = size,
             .row_stride = row_stride,
             .column_stride = column_stride};
  }

  [[nodiscard]] const Matrices& view() const { return view_; }
  [[nodiscard]] float at(size_t matrix, size_t row, size_t column) const {
    return values_[(matrix * view_.batch_stride) + (row * view_.row_stride) +
                   (column * view_.column_stride)];
  }

 private:
  std::vector<float> values_;
  Halves halves_;
  Matrices view_;
};

// Takes the sizes from `gemm`, and everything else from `random`.
void check(Gemm gemm, Layout left_layout, Layout right_layout, std::mt19937& random) {
  const auto any_type = [&] {
    return gemm.rounds ? std::array{Dtype::fp32, Dtype::bf16}.at(random() % 2)
                       : static_cast<Dtype>(random() % 3);
  };
  const Operand left(gemm.batch, gemm.rows, gemm.depth, left_layout, any_type(), random);
  const Operand right(gemm.batch, gemm.depth, gemm.columns, right_layout, any_type(), random);
  const Operand addend(gemm.batch, gemm.rows, gemm.columns, static_cast<Layout>(random() % 4),
                       any_type(), random);
  const bool adds = random() % 2 == 0;
  const Dtype dtype = any_type();
  std::vector<float> wide(gemm.batch * gemm.rows * gemm.columns, kNan);
  Halves narrow(wide.size(), 0x7FFF);
  gemm.left = left.view();
  gemm.right = right.view();
  gemm.addend = adds ? addend.view() : Matrices{};
  gemm.alpha = 0.75;
  gemm.beta = 2;
  gemm.result = dtype == Dtype::fp32 ? writing(wide) : writing(narrow, dtype);
  multiply(gemm, real_threads(1 + (random() % 3)));
  for (size_t i = 0; i < wide.size(); ++i) {
    const size_t matrix = i / (gemm.rows * gemm.columns);
    const size_t row = i / gemm.columns % gemm.rows;
    const size_t column = i % gemm.columns;
    float sum = 0;
    for (size_t k = 0; k < gemm.depth; ++k)
      sum += left.at(matrix, row, k) * right.at(matrix, k, column);
    const double exact = (0.75 * sum) + (adds ? 2 * addend.at(matrix, row, column) : 0);
    ASSERT_EQ(dtype == Dtype::fp32 ? wide[i] : decode(narrow[i], dtype),
              dtype == Dtype::fp32 ? exact : decode(encode(exact, dtype), dtype))
        << gemm.rows << " x " << gemm.columns << " x " << gemm.depth << " at " << i;
  }
}

TEST_P(Multiply, IsTheExactProductRoundedOnceForAnySmallShapeTypeAndLayout) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 400; ++trial) {
    check({.batch = 1 + (random() % 2),
           .rows = random() % 28,
           .columns = random() % 70,
           .depth = random() % 40,
           .rounds = trial % 32 < 16},
          static_cast<Layout>(trial % 4), static_cast<Layout>(trial / 4 % 4), random);
  }
}

TEST_P(Multiply, IsRightAcrossTheEdgesOfBlocks) {
  std::mt19937 random(3);
  for (const Layout layout : {Layout::rows, Layout::columns}) {
    check({.rows = 531, .columns = 35, .depth = 300}, layout, layout, random);
    check({.rows = 13, .columns = 1601, .depth = 515}, layout, layout, random);
    check({.rows = 264, .columns = 768, .depth = 257}, layout, layout, random);
    check({.rows = 600, .columns = 70, .depth = 801, .rounds = true}, layout, layout, random);
    check({.rows = 30, .columns = 801, .depth = 99, .rounds = true}, layout, layout, random);
    for (const size_t rows : {1, 3, 23}) {
      check({.rows = rows, .columns = 1601, .depth = 301}, layout, layout, random);
    }
  }
}

TEST_P(Multiply, ANanStaysInItsOwnRowAndLeavesNoTraceForTheNextCall) {
  std::vector<float> left = {kNan, 1, 2, 3};
  const std::vector<float> right = {1, 1};
  std::vector<float> result(2);
  const Gemm gemm = {.rows = 2,
                     .columns = 1,
                     .depth = 2,
                     .left = {.data = left.data(), .row_stride = 2, .column_stride = 1},
                     .right = {.data = right.data(), .row_stride = 1, .column_stride = 1},
                     .result = writing(result)};
  multiply(gemm, {});
  EXPECT_TRUE(std::isnan(result[0]));
  EXPECT_EQ(result[1], 5);
  left[0] = 4;
  multiply(gemm, {});
  EXPECT_EQ(result[0], 5);
}

}  // namespace
}  // namespace mezzo::kernels
