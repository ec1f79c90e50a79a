#pragma once

// The right operand of a product in bf16, packed, as a weight can be once and for all.
//
// Note [The packed layout]
// The columns are cut into panels of 64, and the last panel is padded with zeros to a multiple of
// 16. A panel holds, for each pair of rows, the two numbers of each column side by side. The depth
// is padded with zeros to a multiple of 32. AVX512-BF16 and AMX read such pairs, and without them a
// shuffle widens either half.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

inline constexpr std::size_t kPanelColumns = 64;

constexpr std::size_t round_up(std::size_t a, std::size_t b) { return divide_up(a, b) * b; }
constexpr std::size_t padded_depth(std::size_t depth) { return round_up(depth, 32); }

// Of the panel that starts `remaining` columns before the end.
constexpr std::size_t panel_width(std::size_t remaining) {
  return std::min(kPanelColumns, round_up(remaining, 16));
}

// Where the panel that starts at `column` lies.
constexpr std::size_t panel_offset(std::size_t depth, std::size_t column) {
  return padded_depth(depth) * column;
}

// With a cache line to spare, which a kernel with wide strips may read.
constexpr std::size_t packed_size(std::size_t depth, std::size_t columns) {
  return panel_offset(depth, round_up(columns, 16)) + 32;
}

// Takes the first of the matrices, and rounds it to bf16. It leaves the spare line alone, so
// threads may pack a panel each. `least_width` pads the last panel further.
void pack(const Matrices& from, std::size_t depth, std::size_t columns, std::uint16_t* to,
          std::size_t least_width = 0);

// One panel, from rows that start anywhere in `from`. It reads the whole width of the panel.
void pack_lines(const std::uint16_t* from, std::span<const std::size_t> starts, std::size_t columns,
                std::uint16_t* to);

// Rounds sums that lie `pitch` apart to bf16, and writes each of their columns as a row. It reads
// their columns in sixteens.
void round_transposed(const float* sums, std::size_t pitch, std::size_t rows, std::size_t columns,
                      std::uint16_t* to, std::size_t to_pitch);

}  // namespace mezzo::kernels
