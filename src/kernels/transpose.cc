#include "kernels/transpose.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/transpose.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void transpose_in_fours(const WidenedRows& given) {
  constexpr size_t kPiece = 256;
  const WidenedRows job = given;
  alignas(64) std::array<float, 4 * kPiece> lines;
  for (size_t row = 0; row < job.rows; row += kPiece) {
    const size_t count = std::min(kPiece, job.rows - row);
    for (size_t column = 0; column < job.columns; column += 4) {
      for (size_t i = 0; i < 4; ++i) {
        float* line = &lines[i * kPiece];
        const size_t filled = column + i < job.columns ? count : 0;
        widen(job.from.dtype, job.from.data,
              job.from.offset(0, row, std::min(column + i, job.columns - 1)), 1, filled, line);
        std::fill(line + filled, line + (divide_up(count, 4) * 4), 0);
      }
      float* to = job.to + (row * job.pitch) + column;
      for (size_t i = 0; i < count; i += 4)
        transpose_square(&lines[i], kPiece, to + (i * job.pitch), job.pitch);
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(transpose_in_fours);

void transpose(const WidenedRows& rows) { HWY_DYNAMIC_DISPATCH(transpose_in_fours)(rows); }

}  // namespace mezzo::kernels
#endif
