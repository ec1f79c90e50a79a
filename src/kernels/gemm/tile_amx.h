#pragma once

// The product in AMX's tiles, over a `Unit` that has its instructions. A test gives it one in
// software.
//
// Tiles 0 to 3 hold 32 by 32 sums, 4 and 5 the rows, and 6 and 7 the columns. Each has 16 rows of
// 64 bytes. A tile's rows must lie evenly, so the left operand is copied first.

#include <algorithm>
#include <cstring>

#include "kernels/gemm/tile.h"

namespace mezzo::kernels::amx {

inline constexpr std::size_t kSide = 16;
inline constexpr std::size_t kStep = 32;  // Of the depth.

struct Square {
  const std::uint16_t* left;
  std::size_t left_pitch;
  const std::uint16_t* right;
  std::size_t width;  // Of the panel.
  std::size_t depth;
  float* sums;
  std::size_t pitch;
  bool accumulates;
};

template <class Unit, bool kTall, bool kWide>
void multiply_square(Unit& unit, const Square square) {
  const std::size_t left_bytes = square.left_pitch * sizeof(std::uint16_t);
  const std::size_t right_bytes = 2 * square.width * sizeof(std::uint16_t);
  const std::size_t bytes = square.pitch * sizeof(float);
  const auto each_of_sums = [&](const auto& visit) {
    visit.template operator()<0>(square.sums);
    if constexpr (kWide) visit.template operator()<1>(square.sums + kSide);
    if constexpr (kTall) visit.template operator()<2>(square.sums + (kSide * square.pitch));
    if constexpr (kTall && kWide)
      visit.template operator()<3>(square.sums + (kSide * square.pitch) + kSide);
  };
  unit.clear_sums();
  if (square.accumulates)
    each_of_sums([&]<int kTile>(float* sums) { unit.template load<kTile>(sums, bytes); });
  for (std::size_t k = 0; k < square.depth; k += kStep) {
    const std::uint16_t* right = square.right + (k * square.width);
    unit.template load<4>(square.left + k, left_bytes);
    unit.template load<6>(right, right_bytes);
    unit.template add_product<0, 4, 6>();
    if constexpr (kWide) {
      unit.template load<7>(right + (2 * kSide), right_bytes);
      unit.template add_product<1, 4, 7>();
    }
    if constexpr (kTall) {
      unit.template load<5>(square.left + (kSide * square.left_pitch) + k, left_bytes);
      unit.template add_product<2, 5, 6>();
    }
    if constexpr (kTall && kWide) unit.template add_product<3, 5, 7>();
  }
  each_of_sums([&]<int kTile>(float* sums) { unit.template store<kTile>(sums, bytes); });
}

// With zeros up to whole tiles.
inline void gather_rows(const Tile& tile, std::uint16_t* to, std::size_t pitch) {
  for (const std::size_t row : tile.rows) {
    std::uint16_t* end = to;
    const std::size_t piece = tile.pair_stride == 2 ? tile.run_length : 2;
    for (const std::size_t run : tile.runs) {
      for (std::size_t k = 0; k < tile.run_length; k += piece)
        end = std::copy_n(tile.left + row + run + (k / 2 * tile.pair_stride), piece, end);
    }
    to += pitch;
    std::fill(end, to, 0);
  }
  std::fill_n(to, (round_up(tile.rows.size(), kSide) - tile.rows.size()) * pitch, 0);
}

template <class Unit>
void multiply(Unit& unit, const Tile& tile) {
  const std::size_t rows = tile.rows.size();
  const std::size_t depth = padded_depth(tile.depth());
  const std::size_t pitch = tile.pitch;
  // A power of two between rows would put them all in the same cache sets.
  const std::size_t left_pitch = depth | kStep;
  Scratch scratch;
  float* spare = scratch.floats((2 * kSide * pitch) + (round_up(rows, kSide) * left_pitch / 2));
  auto* left = reinterpret_cast<std::uint16_t*>(spare + (2 * kSide * pitch));
  gather_rows(tile, left, left_pitch);
  // Whole tiles are stored, so rows that end inside one go through `spare`.
  const std::size_t whole = rows % kSide == 0 ? rows : rows / (2 * kSide) * (2 * kSide);
  if (tile.accumulates)
    std::memcpy(spare, tile.sums + (whole * pitch), (rows - whole) * pitch * sizeof(float));
  for (std::size_t column = 0; column < tile.columns; column += 2 * kSide) {
    const std::size_t panel = column / kPanelColumns * kPanelColumns;
    const bool wide = tile.columns - column > kSide;
    for (std::size_t row = 0; row < rows; row += 2 * kSide) {
      const auto tall =
          wide ? multiply_square<Unit, true, true> : multiply_square<Unit, true, false>;
      const auto low =
          wide ? multiply_square<Unit, false, true> : multiply_square<Unit, false, false>;
      (rows - row > kSide ? tall : low)(
          unit, {.left = left + (row * left_pitch),
                 .left_pitch = left_pitch,
                 .right = tile.right + panel_offset(depth, panel) + (2 * (column - panel)),
                 .width = panel_width(tile.columns - panel),
                 .depth = depth,
                 .sums = (row < whole ? tile.sums + (row * pitch) : spare) + column,
                 .pitch = pitch,
                 .accumulates = tile.accumulates});
    }
  }
  std::memcpy(tile.sums + (whole * pitch), spare, (rows - whole) * pitch * sizeof(float));
}

}  // namespace mezzo::kernels::amx
