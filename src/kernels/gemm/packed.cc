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
  std::array<float, 256> piece;
  for (size_t begin = 0; begin < count; begin += piece.size()) {
    const size_t length = std::min(piece.size(), count - begin);
    widen(from.dtype, from.data, offset + (begin * stride), stride, length, piece.data());
    narrow(piece.data(), length, Dtype::bf16, to, begin);
  }
}

void pack_by_rows(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to) {
  const size_t width = panel_width(columns);
  const bool is_ready = from.dtype == Dtype::bf16 && from.column_stride == 1 && columns == width;
  std::array<std::array<std::uint16_t, kPanelColumns>, 3> lines = {};
  const auto line = [&](size_t k) -> const void* {
    if (k == depth) return lines[2].data();
    if (is_ready) return advanced<Bf16>(from.data, k * from.row_stride);
    gather_line(from, k * from.row_stride, from.column_stride, columns, lines[k % 2].data());
    return lines[k % 2].data();
  };
  for (size_t k = 0; k < depth; k += 2, to += 2 * width) {
    const void* even = line(k);
    const void* odd = line(k + 1);
    for (Whole at = {}; at.index < width; at.index += kLanes) {
      const Bits pairs =
          hn::Or(hn::PromoteTo(kU32, at.load(kU16, even)), bits_of(Bf16::load(odd, at)));
      at.store(pairs, kU32, to);
    }
  }
}

// A pair is moved as if it were one float.
void pack_by_columns(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to) {
  constexpr size_t kPairs = 128;
  const size_t width = panel_width(columns);
  std::array<float, 4 * kPairs> lines;
  for (size_t column = 0; column < width; column += 4) {
    for (size_t k = 0; k < depth; k += 2 * kPairs) {
      const size_t length = std::min(2 * kPairs, depth - k);
      if (length % 8 != 0 || column + 4 > columns) lines = {};
      for (size_t i = 0; i < 4 && column + i < columns; ++i) {
        gather_line(from, from.offset(0, k, column + i), 1, length, &lines[i * kPairs]);
      }
      float* pairs = reinterpret_cast<float*>(to + (k * width)) + column;
      for (size_t pair = 0; 2 * pair < length; pair += 4) {
        transpose_square(&lines[pair], kPairs, pairs + (pair * width), width);
      }
    }
  }
}

void pack_panels(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to) {
  for (size_t column = 0; column < columns; column += kPanelColumns) {
    const size_t width = panel_width(columns - column);
    std::uint16_t* panel = to + panel_offset(depth, column);
    std::fill(panel + (depth / 2 * 2 * width), panel + panel_offset(depth, width), 0);
    (from.row_stride == 1 ? pack_by_columns : pack_by_rows)(
        from.advanced(column * from.column_stride), depth,
        std::min(kPanelColumns, columns - column), panel);
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(pack_panels);

void pack(const Matrices& from, size_t depth, size_t columns, std::uint16_t* to) {
  HWY_DYNAMIC_DISPATCH(pack_panels)(from, depth, columns, to);
}

}  // namespace mezzo::kernels
#endif
