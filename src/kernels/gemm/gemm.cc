#include "kernels/gemm/gemm.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/gemv.h"
#include "kernels/gemm/native.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/gemm.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

// The result is cut into blocks, one task each. For each slice of the depth, a task
//   1. widens its rows of `left`, which then stay in the L2 cache;
//   2. widens a few panels of `right` at a time, each of which fits the L1 cache;
//   3. adds one register tile for each panel and each few rows to the block's fp32 sums.
// After the last slice each tile is scaled, rounded and written.

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kTileRows = kLanes >= 16 || HWY_ARCH_ARM_A64 ? 12 : 6;
constexpr size_t kTileColumns = 2 * kLanes;
constexpr size_t kSlice = kLanes >= 16 ? 192 : 256;
// A power of two between rows would put them all in the same cache sets.
constexpr size_t kPitch = kSlice + 16;
constexpr size_t kBlockRows = 264;
constexpr size_t kBlockColumns = 768;
constexpr size_t kGroupColumns = 64;

struct Workspace {
  alignas(64) std::array<float, kBlockRows * kPitch> left;
  alignas(64) std::array<float, kGroupColumns * kSlice> right;
  alignas(64) std::array<float, kBlockRows * kBlockColumns> sums;
  alignas(64) std::array<float, std::max(4 * kPitch, kBlockRows)> lines;
};

// A rectangle of one matrix, as `lines` rows of `left` or columns of `right` by `depth`.
struct Operand {
  const void* data;
  Dtype dtype;
  size_t offset;
  size_t line_stride;
  size_t depth_stride;
  size_t lines;
  size_t depth;
};

// As left[row][depth].
template <class Format>
void pack_left_by_rows(const Operand from, Workspace& space) {
  for (size_t row = 0; row < from.lines; ++row) {
    const size_t offset = from.offset + (row * from.line_stride);
    if (row + 4 < from.lines && from.depth_stride == 1) {
      prefetch<Format>(from.data, offset + (4 * from.line_stride), from.depth);
    }
    widen<Format>(from.data, offset, from.depth_stride, from.depth, &space.left[row * kPitch]);
  }
}

// As left[tile][depth][row of the tile], for a matrix whose columns are contiguous.
template <class Format>
void pack_left_by_depth(const Operand from, Workspace& space) {
  for (size_t k = 0; k < from.depth; ++k) {
    const size_t offset = from.offset + (k * from.depth_stride);
    if (k + 4 < from.depth)
      prefetch<Format>(from.data, offset + (4 * from.depth_stride), from.lines);
    widen<Format>(from.data, offset, 1, from.lines, space.lines.data());
    for (size_t row = 0; row < from.lines; row += kTileRows) {
      std::memcpy(&space.left[(row * kPitch) + (k * kTileRows)], &space.lines[row],
                  kTileRows * sizeof(float));
    }
  }
}

// Both as right[panel][depth][column of the panel]. Columns past the edge are zero.
template <class Format>
void pack_right_by_depth(const Operand from, Workspace& space) {
  for (size_t k = 0; k < from.depth; ++k) {
    const size_t offset = from.offset + (k * from.depth_stride);
    if (k + 12 < from.depth && from.line_stride == 1) {
      prefetch<Format>(from.data, offset + (12 * from.depth_stride), from.lines);
    }
    for (size_t column = 0; column < from.lines; column += kTileColumns) {
      float* to = &space.right[(column * kSlice) + (k * kTileColumns)];
      const size_t first = offset + (column * from.line_stride);
      if (column + kTileColumns <= from.lines) {
        widen<Format>(from.data, first, from.line_stride, kTileColumns, to);
      } else {
        std::fill_n(to, kTileColumns, 0.0F);
        widen<Format>(from.data, first, from.line_stride, from.lines - column, to);
      }
    }
  }
}

template <class Format>
void pack_right_by_columns(const Operand from, Workspace& space) {
  const size_t padded = divide_up(from.lines, kTileColumns) * kTileColumns;
  for (size_t first = 0; first < padded; first += 4) {
    for (size_t column = first; column < first + 4; ++column) {
      float* line = &space.lines[(column - first) * kPitch];
      const size_t offset = from.offset + (column * from.line_stride);
      if (column + 4 < from.lines) {
        prefetch<Format>(from.data, offset + (4 * from.line_stride), from.depth);
      }
      if (column < from.lines) {
        widen<Format>(from.data, offset, 1, from.depth, line);
      } else {
        std::fill_n(line, from.depth, 0.0F);
      }
    }
    const size_t in_panel = first % kTileColumns;
    float* to = &space.right[((first - in_panel) * kSlice) + in_panel];
    for (size_t k = 0; k < from.depth; k += 4) {
      transpose_square(&space.lines[k], kPitch, to + (k * kTileColumns), kTileColumns);
    }
  }
}

// sums = left x right, plus what `sums` held unless this is the first slice.
template <size_t kRows, size_t kRowStride, size_t kDepthStride>
HWY_NOINLINE void multiply_tile(const float* HWY_RESTRICT left, const float* HWY_RESTRICT right,
                                size_t depth, bool first, float* HWY_RESTRICT sums) {
  std::array<Floats, 2 * kRows> tile;
  HWY_UNROLL(24)
  for (size_t i = 0; i < 2 * kRows; ++i) {
    hwy::Prefetch(sums + (i * kLanes));
    tile[i] = hn::Zero(kF32);
  }
  HWY_UNROLL(4)
  for (size_t k = 0; k < depth; ++k, left += kDepthStride, right += kTileColumns) {
    const Floats low = hn::Load(kF32, right);
    const Floats high = hn::Load(kF32, right + kLanes);
    HWY_UNROLL(12)
    for (size_t row = 0; row < kRows; ++row) {
      const Floats factor = splat(left[row * kRowStride]);
      tile[2 * row] = hn::MulAdd(factor, low, tile[2 * row]);
      tile[(2 * row) + 1] = hn::MulAdd(factor, high, tile[(2 * row) + 1]);
    }
  }
  HWY_UNROLL(24)
  for (size_t i = 0; i < 2 * kRows; ++i) {
    float* to = sums + (i * kLanes);
    hn::Store(first ? tile[i] : hn::Add(tile[i], hn::Load(kF32, to)), kF32, to);
  }
}

using TileKernel = void (*)(const float*, const float*, size_t, bool, float*);

// Indexed by the number of rows, less one.
template <size_t kRowStride, size_t kDepthStride, size_t... kIndex>
constexpr std::array<TileKernel, kTileRows> tile_kernels(std::index_sequence<kIndex...> /*rows*/) {
  return {&multiply_tile<kIndex + 1, kRowStride, kDepthStride>...};
}
constexpr auto kKernelsByRows = tile_kernels<kPitch, 1>(std::make_index_sequence<kTileRows>());
constexpr auto kKernelsByDepth = tile_kernels<1, kTileRows>(std::make_index_sequence<kTileRows>());

// Writes the tiles of one group of panels, which lie one panel after another in `sums`.
template <class Format>
void write_group(const Gemm& gemm, const Area area, const float* sums) {
  const Matrices addend = gemm.addend;
  const Floats alpha = splat(gemm.alpha);
  const Floats beta = splat(gemm.beta);
  std::array<float, kGroupColumns> extra = {};
  for (size_t row = 0; row < area.rows; ++row) {
    if (addend.data != nullptr && (row == 0 || addend.row_stride != 0)) {
      widen(addend.dtype, addend.data, addend.offset(area.matrix, area.row + row, area.column),
            addend.column_stride, area.columns, extra.data());
    }
    auto* to = static_cast<Format::Element*>(gemm.result.data) +
               (((area.matrix * gemm.rows) + area.row + row) * gemm.columns) + area.column;
    for_each_vector(0, area.columns, [&](auto at) HWY_ATTR {
      const size_t in_panel = at.index % kTileColumns;
      const Floats sum = hn::Load(
          kF32, sums + ((at.index - in_panel) * area.rows) + (row * kTileColumns) + in_panel);
      Format::store(hn::MulAdd(sum, alpha, hn::Mul(Fp32::load(extra.data(), at), beta)), to, at);
    });
  }
}

// Returns the tile kernels for the layout that it chose.
const std::array<TileKernel, kTileRows>& pack_left(const Gemm& gemm, const Area& block, size_t k,
                                                   size_t depth, Workspace& space) {
  const Matrices& m = gemm.left;
  const Operand from = {.data = m.data,
                        .dtype = m.dtype,
                        .offset = m.offset(block.matrix, block.row, k),
                        .line_stride = m.row_stride,
                        .depth_stride = m.column_stride,
                        .lines = block.rows,
                        .depth = depth};
  const bool by_depth = from.line_stride == 1 && from.depth_stride != 1;
  with_format(from.dtype, [&]<class Format>(Format) HWY_ATTR {
    by_depth ? pack_left_by_depth<Format>(from, space) : pack_left_by_rows<Format>(from, space);
  });
  return by_depth ? kKernelsByDepth : kKernelsByRows;
}

void pack_right(const Gemm& gemm, const Area& group, size_t k, size_t depth, Workspace& space) {
  const Matrices& m = gemm.right;
  const Operand from = {.data = m.data,
                        .dtype = m.dtype,
                        .offset = m.offset(group.matrix, k, group.column),
                        .line_stride = m.column_stride,
                        .depth_stride = m.row_stride,
                        .lines = group.columns,
                        .depth = depth};
  with_format(from.dtype, [&]<class Format>(Format) HWY_ATTR {
    from.depth_stride == 1 && from.line_stride != 1 ? pack_right_by_columns<Format>(from, space)
                                                    : pack_right_by_depth<Format>(from, space);
  });
}

void multiply_block(const Gemm& gemm, const Area& block, Workspace& space) {
  // An empty depth still takes one slice, which gives the zeros.
  const size_t slices = std::max<size_t>(1, divide_up(gemm.depth, kSlice));
  const size_t slice_depth = divide_up(gemm.depth, slices);
  for (size_t slice = 0; slice < slices; ++slice) {
    const size_t k = std::min(slice * slice_depth, gemm.depth);
    const size_t depth = std::min(slice_depth, gemm.depth - k);
    const auto& kernels = pack_left(gemm, block, k, depth, space);
    for (size_t first = 0; first < block.columns; first += kGroupColumns) {
      Area group = block;
      group.column += first;
      group.columns = std::min(kGroupColumns, block.columns - first);
      pack_right(gemm, group, k, depth, space);
      // With one slice nothing has to be remembered, and the sums can stay in the cache.
      float* sums = &space.sums[slices == 1 ? 0 : first * block.rows];
      for (size_t column = 0; column < group.columns; column += kTileColumns) {
        for (size_t row = 0; row < block.rows; row += kTileRows) {
          kernels[std::min(kTileRows, block.rows - row) - 1](
              &space.left[row * kPitch], &space.right[column * kSlice], depth, slice == 0,
              sums + (column * block.rows) + (row * kTileColumns));
        }
      }
      if (slice + 1 < slices) continue;
      with_format(gemm.result.dtype,
                  [&]<class Format>(Format) HWY_ATTR { write_group<Format>(gemm, group, sums); });
    }
  }
}

void multiply_blocks(const Gemm& gemm, const Threads& threads) {
  const BlockLimits limits = {.rows = kBlockRows,
                              .columns = kBlockColumns,
                              .tile_rows = kTileRows,
                              .tile_columns = kTileColumns};
  for_each_block(gemm, threads, limits, [&](const Area& block) HWY_ATTR {
    thread_local const auto space = std::make_unique<Workspace>();
    multiply_block(gemm, block, *space);
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(multiply_blocks);

void multiply(const Gemm& gemm, const Threads& threads) {
  const size_t results = gemm.batch * gemm.rows * gemm.columns;
  if (results == 0) return;
  // Below this many multiplications, waking a thread costs more than it saves.
  constexpr size_t kWorthThreads = size_t{1} << 16;
  const Threads alone;
  const Threads& used = results * gemm.depth < kWorthThreads ? alone : threads;
  constexpr size_t kWorthPacking = 8;
  if (suits_tiles(gemm) &&
      (gemm.rows > kWorthPacking || gemm.packed_right != nullptr || !suits_gemv(gemm))) {
    multiply_in_tiles(gemm, used);
    return;
  }
  suits_gemv(gemm) ? gemv(gemm, used) : HWY_DYNAMIC_DISPATCH(multiply_blocks)(gemm, used);
}

}  // namespace mezzo::kernels
#endif
