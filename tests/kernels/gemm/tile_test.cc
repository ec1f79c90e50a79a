#include "kernels/gemm/tile.h"

#include <bit>
#include <cstring>
#include <random>

#include "../oracle.h"
#include "../targets.h"
#include "kernels/gemm/tile_amx.h"
#include "kernels/gemm/tile_kernels.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Widening);

using Multiply = void (*)(const Tile&);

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

std::vector<size_t> spaced(size_t count, size_t step) {
  std::vector<size_t> offsets(count);
  for (size_t i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

struct Sizes {
  size_t rows;
  size_t columns;
  size_t runs;
  size_t run_length;
};

// A NaN follows each run, and the rows come in any order.
void check(Multiply multiply, Sizes sizes, std::mt19937& random) {
  const auto [height, columns, count, length] = sizes;
  const size_t depth = count * length;
  const std::vector<size_t> runs = spaced(count, length + 1);
  std::vector<size_t> rows = spaced(height, count * (length + 1));
  std::ranges::shuffle(rows, random);
  std::vector<float> left = digits(height * count * (length + 1), random);
  for (size_t i = length; i < left.size(); i += length + 1) left[i] = kNan;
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
  const size_t pitch = pitch_of_sums(columns);
  Scratch scratch;
  float* sums = scratch.floats((height * pitch) + 1);
  const bool accumulates = random() % 2 == 0;
  std::fill_n(sums, height * pitch, accumulates ? 7 : kNan);
  sums[height * pitch] = kNan;
  multiply({.left = left_halves.data(),
            .rows = rows,
            .runs = runs,
            .run_length = length,
            .right = packed.data(),
            .columns = columns,
            .sums = sums,
            .pitch = pitch,
            .accumulates = accumulates,
            .fetches_ahead = random() % 2 == 0});
  EXPECT_TRUE(std::isnan(sums[height * pitch]));
  for (size_t i = 0; i < height * columns; ++i) {
    float sum = accumulates ? 7 : 0;
    for (size_t k = 0; k < depth; ++k) {
      sum += left[rows[i / columns] + runs[k / length] + (k % length)] *
             right[(k * down) + (i % columns * across)];
    }
    ASSERT_EQ(sums[(i / columns * pitch) + (i % columns)], sum)
        << height << " x " << columns << " x " << depth << " at " << i;
  }
}

void check_many(Multiply multiply, int trials) {
  std::mt19937 random(1);
  for (int trial = 0; trial < trials; ++trial) {
    check(multiply,
          {.rows = 1 + (random() % 50),
           .columns = random() % 140,
           .runs = 1 + (random() % 3),
           .run_length = 2 * (random() % 12)},
          random);
  }
  for (const size_t length : {64, 86, 258}) {
    for (const size_t rows : {1, 2, 3, 25})
      check(multiply, {.rows = rows, .columns = 130, .runs = 3, .run_length = length}, random);
  }
}

TEST_P(Widening, TheProductIsExactForAnyShapeAndLayout) { check_many(multiply_widening, 100); }

TEST(Tile, TheBestInstructionsGiveTheExactProduct) { check_many(multiply, 100); }

// The instructions as Intel's manual defines them, on tiles of 16 rows of 64 bytes.
class SoftwareAmx {
 public:
  void clear_sums() { std::fill_n(tiles_.begin(), 4, Rows()); }

  template <int kTile>
  void load(const void* from, size_t pitch) {
    for (size_t i = 0; i < 16; ++i)
      std::memcpy(&tiles_[kTile][i], static_cast<const char*>(from) + (i * pitch), 64);
  }
  template <int kTile>
  void store(void* to, size_t pitch) {
    for (size_t i = 0; i < 16; ++i)
      std::memcpy(static_cast<char*>(to) + (i * pitch), &tiles_[kTile][i], 64);
  }
  template <int kSums, int kLeft, int kRight>
  void add_product() {
    for (size_t m = 0; m < 16; ++m) {
      for (size_t n = 0; n < 16; ++n) {
        auto sum = std::bit_cast<float>(tiles_[kSums][m][n]);
        for (size_t k = 0; k < 16; ++k) sum += dot(tiles_[kLeft][m][k], tiles_[kRight][k][n]);
        tiles_[kSums][m][n] = std::bit_cast<std::uint32_t>(sum);
      }
    }
  }

 private:
  using Rows = std::array<std::array<std::uint32_t, 16>, 16>;

  static float dot(std::uint32_t a, std::uint32_t b) {
    return (std::bit_cast<float>(a << 16) * std::bit_cast<float>(b << 16)) +
           (std::bit_cast<float>(a & 0xFFFF'0000) * std::bit_cast<float>(b & 0xFFFF'0000));
  }

  std::array<Rows, 8> tiles_ = {};
};

TEST(Tile, AmxInSoftwareGivesTheExactProduct) {
  check_many(
      [](const Tile& tile) {
        SoftwareAmx unit;
        amx::multiply(unit, tile);
      },
      40);
}

}  // namespace
}  // namespace mezzo::kernels
