// In fp32, which oneDNN multiplies on any CPU, through the same calls and the same layout.

#include "provider/ops/onednn.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <thread>
#include <vector>

namespace mezzo::provider {
namespace {

using std::size_t;

// Of small whole numbers, so that every sum is exact.
template <class Element>
void check(OneDnn& library, size_t rows, size_t columns, size_t depth) {
  std::mt19937 random(rows + columns + depth);
  const auto stored = [](float value) {
    if constexpr (std::is_same_v<Element, float>) return value;
    return static_cast<float>(std::bit_cast<std::uint32_t>(value) >> 16);
  };
  const size_t pitch = depth + 3;
  const size_t width = kernels::padded_columns(columns);
  std::vector<Element> left(rows * pitch);
  std::vector<Element> right(kernels::packed_size(depth, columns));
  std::vector<float> expected(rows * width);
  for (size_t k = 0; k < depth; ++k) {
    std::vector<float> factors(rows);
    for (size_t row = 0; row < rows; ++row) {
      factors[row] = static_cast<float>(random() % 9) - 4;
      left[(row * pitch) + k] = static_cast<Element>(stored(factors[row]));
    }
    for (size_t column = 0; column < columns; ++column) {
      const float value = static_cast<float>(random() % 9) - 4;
      const size_t panel = column / 64 * 64 * kernels::padded_depth(depth);
      right[panel + (k / 2 * 128) + (column % 64 * 2) + (k % 2)] =
          static_cast<Element>(stored(value));
      for (size_t row = 0; row < rows; ++row) {
        expected[(row * width) + column] += factors[row] * value;
      }
    }
  }
  std::vector<float> sums(expected.size(), -1);
  ASSERT_TRUE(library.multiply({.left = reinterpret_cast<const std::uint16_t*>(left.data()),
                                .left_pitch = pitch,
                                .right = reinterpret_cast<const std::uint16_t*>(right.data()),
                                .rows = rows,
                                .columns = columns,
                                .depth = depth,
                                .sums = sums.data()}));
  ASSERT_EQ(sums, expected) << rows << " x " << columns << " x " << depth;
}

size_t threads_of_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST(OneDnn, TilesOfAnyShapeAreExactAndStartNoThreads) {
  const size_t before = threads_of_process();
  OneDnn in_fp32(Dtype::fp32);
  OneDnn* in_bf16 = native_multiply().library;
  std::mt19937 random(5);
  for (int trial = 0; trial < 40; ++trial) {
    const size_t rows = 1 + (random() % 150);
    const size_t columns = 1 + (random() % 200);
    const size_t depth = 1 + (random() % (trial % 8 == 0 ? 1100 : 70));
    check<float>(in_fp32, rows, columns, depth);
    if (in_bf16 != nullptr) check<std::uint16_t>(*in_bf16, rows, columns, depth);
  }
  EXPECT_EQ(threads_of_process(), before);
}

TEST(OneDnn, IsUsedWhereverTheCpuHasBf16Instructions) {
  EXPECT_EQ(native_multiply().problem, "");
  EXPECT_EQ(native_multiply().library != nullptr, __builtin_cpu_supports("avx512bf16") != 0);
}

TEST(OneDnn, TheCacheStaysBoundedWhileThreadsShareIt) {
  OneDnn library(Dtype::fp32);
  const auto multiply_many = [&] {
    for (size_t i = 0; i < OneDnn::kMostPrimitives + 50; ++i) {
      check<float>(library, 1 + (i % 24), 3, 1 + (i / 24));
    }
  };
  {
    const std::jthread other(multiply_many);
    multiply_many();
  }
  EXPECT_EQ(library.cached_primitives(), OneDnn::kMostPrimitives);
}

}  // namespace
}  // namespace mezzo::provider
