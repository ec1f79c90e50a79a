#pragma once

// How a product's result is shared out between threads.

#include <cstddef>
#include <functional>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// A rectangle of the result.
struct Area {
  std::size_t matrix;
  std::size_t row;
  std::size_t column;
  std::size_t rows;
  std::size_t columns;
};

// The largest block, and the tile of which each is a multiple.
struct BlockLimits {
  std::size_t rows;
  std::size_t columns;
  std::size_t tile_rows;
  std::size_t tile_columns;
};

// In even blocks, and enough of them to keep every thread busy to the end.
void for_each_block(const Gemm& gemm, const Threads& threads, const BlockLimits& limits,
                    const std::function<void(const Area&)>& work);

}  // namespace mezzo::kernels
