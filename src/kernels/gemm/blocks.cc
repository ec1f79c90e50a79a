#include "kernels/gemm/blocks.h"

#include <algorithm>

#include "kernels/gemm/packed.h"

namespace mezzo::kernels {

void for_each_block(const Gemm& gemm, const Threads& threads, const BlockLimits& limits,
                    const std::function<void(const Area&)>& work) {
  size_t rows = 0;
  size_t columns = 0;
  const auto down = [&] { return divide_up(gemm.rows, rows); };
  const auto across = [&] { return divide_up(gemm.columns, columns); };
  size_t row_parts = divide_up(gemm.rows, limits.rows);
  size_t column_parts = divide_up(gemm.columns, limits.columns);
  for (;; ++(rows > columns ? row_parts : column_parts)) {
    rows = round_up(divide_up(gemm.rows, row_parts), limits.tile_rows);
    columns = round_up(divide_up(gemm.columns, column_parts), limits.tile_columns);
    const size_t tasks = gemm.batch * down() * across();
    if (tasks % threads.count == 0 || tasks >= 8 * threads.count ||
        std::max(rows, columns) < 2 * limits.tile_columns)
      break;
  }
  for_each_task(threads, gemm.batch * down() * across(), [&](size_t task) {
    const size_t row = task % down() * rows;
    const size_t column = task / down() % across() * columns;
    work({.matrix = task / (down() * across()),
          .row = row,
          .column = column,
          .rows = std::min(rows, gemm.rows - row),
          .columns = std::min(columns, gemm.columns - column)});
  });
}

}  // namespace mezzo::kernels
