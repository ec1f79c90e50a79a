#pragma once

// As much of a product in bf16 as one thread does at a time, with sums in fp32.
//
// Note [Rows and runs]
// The rows of the left operand may lie anywhere, and each is made of the same runs of numbers. A
// matrix has one run. In an image with its channels last, a row is the window of one pixel, and a
// run is one line of it. So one kernel multiplies matrices and convolves, and copies neither.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/packed.h"

namespace mezzo::kernels {

// sums = left x right. Offsets count elements.
struct Tile {
  const std::uint16_t* left = nullptr;
  std::span<const std::size_t> rows;     // Where each starts in `left`.
  std::span<const std::size_t> runs;     // Where each starts in its row.
  std::size_t run_length = 0;            // Even.
  const std::uint16_t* right = nullptr;  // Packed panels: whole ones, or all up to the last.
  std::size_t columns = 0;
  float* sums = nullptr;  // At a cache line. The padding of its rows may be written.
  std::size_t pitch = 0;  // `pitch_of_sums` of as many columns or more.
  // Only with bf16 instructions may the pairs lie apart.
  std::size_t pair_stride = 2;  // From one pair of a run to the next.
  bool accumulates = false;     // It adds to the sums.
  bool fetches_ahead = false;  // The panel that follows each, for a `right` that is not in a cache.

  [[nodiscard]] std::size_t depth() const { return runs.size() * run_length; }
};

constexpr std::size_t pitch_of_sums(std::size_t columns) { return round_up(columns, 32); }

// A number of rows that each kernel divides evenly.
std::size_t tile_rows();

// With the best of `bf16_instructions`. Those take subnormal numbers for zero.
void multiply(const Tile& tile);

}  // namespace mezzo::kernels
