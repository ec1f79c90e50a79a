#pragma once

// Products in bf16 whose right operand is packed, as a weight can be once and for all.
//
// Note [The packed layout]
// The columns are cut into panels of 64. A panel holds, for each pair of rows, the two numbers of
// each column side by side. The depth is padded with zeros to a multiple of 32, and the last panel
// to its full width. bf16 instructions read such pairs, oneDNN calls the layout BA16a64b2a, and
// without those instructions a shuffle widens either half.

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

inline constexpr std::size_t kPanelColumns = 64;

constexpr std::size_t padded_depth(std::size_t depth) { return divide_up(depth, 32) * 32; }
constexpr std::size_t padded_columns(std::size_t columns) {
  return divide_up(columns, kPanelColumns) * kPanelColumns;
}
constexpr std::size_t packed_size(std::size_t depth, std::size_t columns) {
  return padded_depth(depth) * padded_columns(columns);
}

// Both take the first of the matrices, and round it to bf16.
void pack(const Matrices& from, std::size_t depth, std::size_t columns, std::uint16_t* to);
void gather_rows(const Matrices& from, std::size_t rows, std::size_t columns, std::uint16_t* to);

// sums = left x right, for as much of a product as one thread does at a time.
struct Tile {
  const std::uint16_t* left = nullptr;
  std::size_t left_pitch = 0;
  const std::uint16_t* right = nullptr;  // Packed.
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t depth = 0;
  float* sums = nullptr;  // Its pitch is `padded_columns`. The padding may be written.
};

// In fp32 arithmetic. Each sum is added in the same order whatever the tile's shape.
void multiply_widening(const Tile& tile);

}  // namespace mezzo::kernels
