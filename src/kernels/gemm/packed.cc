#include "kernels/gemm/packed.h"

#include <algorithm>
#include <array>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/packed.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// `count` elements that lie `stride` apart, as bf16.
void gather_line(const Matrices& from, size_t offset, size_t stride, size_t count, void* to) {
  if (from.dtype == Dtype::bf16 && stride == 1) {
    std::memcpy(to, advanced<Bf16>(from.data, offset), count * sizeof(Bf16::Element));
    return;
  }
  if (from.dtype == Dtype::fp32 && stride == 1) {
    narrow(static_cast<const float*>(from.data) + offset, count, Dtype::bf16, to, 0);
    return;
  }
  std::array<float, 256> piece;
  for (size_t begin = 0; begin < count; begin += piece.size()) {
    const size_t length = std::min(piece.size(), count - begin);
    widen(from.dtype, from.data, offset + (begin * stride), stride, length, piece.data());
    narrow(piece.data(), length, Dtype::bf16, to, begin);
  }
}

// One panel.
struct Panel {
  Matrices from;
  size_t depth;
  size_t columns;
  size_t width;
  std::uint16_t* to;
};

HWY_INLINE void interleave(const void* even, const void* odd, size_t width, std::uint16_t* to) {
  for (Whole at = {}; at.index < width; at.index += kLanes) {
    at.store(hn::Or(hn::PromoteTo(kU32, at.load(kU16, even)), bits_of(Bf16::load(odd, at))), kU32,
             to);
  }
}

void pack_by_rows(const Panel panel) {
  const auto [from, depth, columns, width, first] = panel;
  const bool is_ready = from.dtype == Dtype::bf16 && from.column_stride == 1 && columns == width;
  std::array<std::array<std::uint16_t, kPanelColumns>, 3> lines = {};
  const auto line = [&](size_t k) -> const void* {
    if (k == depth) return lines[2].data();
    if (is_ready) {
      if (k + 16 < depth) prefetch<Bf16>(from.data, (k + 16) * from.row_stride, width + 31);
      return advanced<Bf16>(from.data, k * from.row_stride);
    }
    gather_line(from, k * from.row_stride, from.column_stride, columns, lines[k % 2].data());
    return lines[k % 2].data();
  };
  for (size_t k = 0; k < depth; k += 2)
    interleave(line(k), line(k + 1), width, first + (k * width));
}

void pack_any_lines(const std::uint16_t* from, std::span<const size_t> starts, size_t width,
                    std::uint16_t* to) {
  static constexpr std::array<std::uint16_t, kPanelColumns> kZeros = {};
  const size_t depth = starts.size();
  std::fill(to + (depth * width), to + panel_offset(depth, width), 0);
  for (size_t k = 0; k < depth; k += 2) {
    interleave(from + starts[k], k + 1 < depth ? from + starts[k + 1] : kZeros.data(), width,
               to + (k * width));
  }
}

using Square = std::array<Bits, kLanes>;

// Each round interleaves the first half of the rows with the second.
HWY_INLINE void transpose(Square& rows) {
  HWY_UNROLL(4)
  for (size_t round = 1; round < kLanes; round *= 2) {
    Square next;
    HWY_UNROLL(8)
    for (size_t i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = hn::InterleaveWholeLower(kU32, rows[i], rows[i + (kLanes / 2)]);
      next[(2 * i) + 1] = hn::InterleaveWholeUpper(kU32, rows[i], rows[i + (kLanes / 2)]);
    }
    rows = next;
  }
}

// A pair is moved as if it were one number. Squares at an edge go through `lines`.
void pack_by_columns(const Panel panel) {
  constexpr size_t kPiece = 2 * kLanes;
  const auto [from, depth, columns, width, to] = panel;
  std::array<std::uint16_t, kLanes * kPiece> lines;
  for (size_t column = 0; column < width; column += kLanes) {
    for (size_t k = 0; k < depth; k += kPiece) {
      const bool is_ready =
          from.dtype == Dtype::bf16 && column + kLanes <= columns && k + kPiece <= depth;
      if (!is_ready) lines = {};
      for (size_t i = 0; !is_ready && i < kLanes && column + i < columns; ++i) {
        gather_line(from, from.offset(0, k, column + i), 1, std::min(kPiece, depth - k),
                    &lines[i * kPiece]);
      }
      const auto* first =
          is_ready ? static_cast<const std::uint16_t*>(from.data) + from.offset(0, k, column)
                   : lines.data();
      const size_t pitch = is_ready ? from.column_stride : kPiece;
      Square square;
      HWY_UNROLL(16)
      for (size_t i = 0; i < kLanes; ++i) {
        square[i] =
            hn::BitCast(kU32, hn::LoadU(hn::ScalableTag<std::uint16_t>(), first + (i * pitch)));
        hwy::Prefetch(first + ((i + kLanes) * pitch));
      }
      transpose(square);
      HWY_UNROLL(16)
      for (size_t i = 0; i < kLanes; ++i)
        Whole{column}.store(square[i], kU32, to + ((k + (2 * i)) * width));
    }
  }
}

void round_by_squares(const float* sums, size_t pitch, size_t rows, size_t columns,
                      std::uint16_t* to, size_t to_pitch) {
  constexpr hn::ScalableTag<std::uint16_t> kHalves;
  for (size_t column = 0; column < columns; column += kLanes) {
    const auto rounded = [=](size_t row) HWY_ATTR {
      const float* from = sums + (std::min(row, rows - 1) * pitch);
      return bits_of(Bf16::round(Fp32::load(from, Whole{column})));
    };
    for (size_t row = 0; row < rows; row += 2 * kLanes) {
      Square square;
      HWY_UNROLL(16)
      for (size_t i = 0; i < kLanes; ++i) {
        square[i] = hn::Or(hn::ShiftRight<16>(rounded(row + (2 * i))), rounded(row + (2 * i) + 1));
      }
      transpose(square);
      for (size_t i = 0; i < std::min(kLanes, columns - column); ++i) {
        hn::StoreN(hn::BitCast(kHalves, square[i]), kHalves, to + ((column + i) * to_pitch) + row,
                   rows - row);
      }
    }
  }
}

void pack_panels(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to,
                 size_t least_width) {
  for (size_t column = 0; column < columns; column += kPanelColumns) {
    const size_t width = std::max(panel_width(columns - column), least_width);
    std::uint16_t* panel = to + panel_offset(depth, column);
    std::fill(panel + (depth / 2 * 2 * width), panel + panel_offset(depth, width), 0);
    (from.row_stride == 1 ? pack_by_columns
                          : pack_by_rows)({.from = from.advanced(column * from.column_stride),
                                           .depth = depth,
                                           .columns = std::min(kPanelColumns, columns - column),
                                           .width = width,
                                           .to = panel});
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(pack_panels);
HWY_EXPORT(pack_any_lines);
HWY_EXPORT(round_by_squares);

void pack_lines(const std::uint16_t* from, std::span<const size_t> starts, size_t columns,
                std::uint16_t* to) {
  HWY_DYNAMIC_DISPATCH(pack_any_lines)(from, starts, panel_width(columns), to);
}

void round_transposed(const float* sums, size_t pitch, size_t rows, size_t columns,
                      std::uint16_t* to, size_t to_pitch) {
  HWY_DYNAMIC_DISPATCH(round_by_squares)(sums, pitch, rows, columns, to, to_pitch);
}

void pack(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to,
          size_t least_width) {
  HWY_DYNAMIC_DISPATCH(pack_panels)(from, depth, columns, to, least_width);
}

}  // namespace mezzo::kernels
#endif
