#include "kernels/gemm/packed.h"

#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Packed);

// Small whole numbers, so that every sum is exact in fp32 and the result has one right value.
std::vector<float> digits(size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 9) - 4;
  return values;
}

Halves halves_of(const std::vector<float>& values) {
  Halves halves;
  for (const float value : values) halves.push_back(std::bit_cast<std::uint32_t>(value) >> 16);
  return halves;
}

void check(size_t rows, size_t columns, size_t depth, std::mt19937& random) {
  const size_t pitch = depth + (random() % 3);
  std::vector<float> left = digits(rows * pitch, random);
  for (size_t i = 0; i < left.size(); ++i) left[i] = i % pitch < depth ? left[i] : kNan;
  const Halves left_halves = halves_of(left);
  const std::vector<float> right = digits(2 * depth * columns, random);
  const Halves right_halves = halves_of(right);
  const std::array<std::pair<size_t, size_t>, 3> layouts = {
      {{columns, 1}, {1, depth}, {2 * columns, 2}}};
  const auto [down, across] = layouts.at(random() % 3);
  Matrices from = {.data = right.data(), .row_stride = down, .column_stride = across};
  if (random() % 2 == 0) from.data = right_halves.data(), from.dtype = Dtype::bf16;
  Halves packed(packed_size(depth, columns), 0x7FFF);
  pack(from, depth, columns, packed.data());
  std::vector<float> sums(rows * padded_columns(columns), kNan);
  multiply_widening({.left = left_halves.data(),
                     .left_pitch = pitch,
                     .right = packed.data(),
                     .rows = rows,
                     .columns = columns,
                     .depth = depth,
                     .sums = sums.data()});
  for (size_t i = 0; i < rows * columns; ++i) {
    const size_t row = i / columns;
    const size_t column = i % columns;
    float sum = 0;
    for (size_t k = 0; k < depth; ++k) {
      sum += left[(row * pitch) + k] * right[(k * down) + (column * across)];
    }
    ASSERT_EQ(sums[(row * padded_columns(columns)) + column], sum)
        << rows << " x " << columns << " x " << depth << " at " << i;
  }
}

TEST_P(Packed, TheProductIsExactForAnySmallShapeAndLayout) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const size_t rows = random() % 28;
    const size_t columns = random() % 140;
    check(rows, columns, random() % 40, random);
  }
}

TEST_P(Packed, TheProductIsExactOverSeveralSlicesOfTheDepth) {
  std::mt19937 random(2);
  for (const size_t depth : {192, 193, 257, 771}) {
    for (const size_t rows : {1, 2, 3, 25}) check(rows, 130, depth, random);
  }
}

TEST_P(Packed, PairsOfRowsLieSideBySideRoundedAndPaddedWithZeros) {
  constexpr size_t kDepth = 3;
  constexpr size_t kColumns = 66;
  std::vector<float> values(kDepth * kColumns);
  for (size_t i = 0; i < values.size(); ++i) values[i] = 1.001F * static_cast<float>(i + 200);
  Halves expected(size_t{2} * 32 * 64);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t k = i / kColumns;
    const size_t column = i % kColumns;
    expected[(column / 64 * 32 * 64) + (k / 2 * 128) + (column % 64 * 2) + (k % 2)] =
        encode(values[i], Dtype::bf16);
  }
  Halves packed(packed_size(kDepth, kColumns), 0x7FFF);
  pack({.data = values.data(), .row_stride = kColumns, .column_stride = 1}, kDepth, kColumns,
       packed.data());
  EXPECT_EQ(packed, expected);
}

}  // namespace
}  // namespace mezzo::kernels
