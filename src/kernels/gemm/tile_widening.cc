#include <algorithm>
#include <array>
#include <utility>

#include "kernels/gemm/tile_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/tile_widening.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

// For each slice of the depth, a tile's rows are widened. Then, for each strip of a panel, the
// first few rows widen the strip in registers as they multiply it. They leave it in the L1 cache
// for the other rows, and fetch the next panel from memory meanwhile.

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kMostRows = kLanes >= 16 || HWY_ARCH_ARM_A64 ? 12 : 6;
constexpr size_t kStrip = 2 * kLanes;
constexpr size_t kSlice = kLanes >= 16 ? 192 : 256;
// A power of two between rows would put them all in the same cache sets.
constexpr size_t kPitch = kSlice + 16;

// Some rows times some columns of one slice.
struct Pass {
  const float* left;
  const std::uint16_t* packed;
  size_t width;                // Of the panel.
  const std::uint16_t* ahead;  // To fetch, at the pace at which `packed` is read.
  float* strip;
  size_t pairs;
  float* sums;
  size_t pitch;
  bool first;  // `sums` holds nothing yet.
};

template <size_t kRows, size_t kVectors>
struct Sums {
  HWY_INLINE explicit Sums(const Pass& pass) {
    HWY_UNROLL(24)
    for (size_t i = 0; i < all.size(); ++i) {
      hwy::Prefetch(place(pass, i));
      all[i] = hn::Zero(kF32);
    }
  }

  static HWY_INLINE float* place(const Pass& pass, size_t i) {
    return pass.sums + (i / kVectors * pass.pitch) + (i % kVectors * kLanes);
  }

  // Adds one step of the depth, to the two vectors of each row from `vector` on.
  HWY_INLINE void add(const float* left, size_t vector, Floats low, Floats high) {
    HWY_UNROLL(12)
    for (size_t row = 0; row < kRows; ++row) {
      const Floats factor = splat(left[row * kPitch]);
      const size_t i = (row * kVectors) + vector;
      all[i] = hn::MulAdd(factor, low, all[i]);
      all[i + 1] = hn::MulAdd(factor, high, all[i + 1]);
    }
  }

  HWY_INLINE void write(const Pass& pass) const {
    HWY_UNROLL(24)
    for (size_t i = 0; i < all.size(); ++i) {
      float* to = place(pass, i);
      hn::StoreU(pass.first ? all[i] : hn::Add(all[i], hn::LoadU(kF32, to)), kF32, to);
    }
  }

  std::array<Floats, kRows * kVectors> all;
};

// For the first and the second of each pair: the bytes of 16 that make four floats of them.
constexpr auto kWidenings = [] {
  std::array<std::array<std::uint8_t, 16>, 2> patterns = {};
  for (size_t half = 0; half < 2; ++half) {
    for (size_t i = 0; i < 16; ++i) patterns[half][i] = i % 4 < 2 ? 0x80 : i - 2 + (2 * half);
  }
  return patterns;
}();

// One loop serves both halves of a pair, since with two the compiler runs out of registers.
template <size_t kRows, size_t kVectors, bool kKeeps>
HWY_NOINLINE void multiply_packed(const Pass& given) {
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  const Pass pass = given;
  Sums<kRows, kVectors> sums(pass);
  HWY_UNROLL(1)
  for (size_t k = 0; k < 2 * pass.pairs; ++k) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kVectors * kLanes; i += 32) {
      hwy::Prefetch(pass.ahead + (k * kVectors * kLanes) + i);
    }
    const auto pattern = hn::LoadDup128(kBytes, kWidenings[k % 2].data());
    const auto* pairs =
        reinterpret_cast<const std::uint8_t*>(pass.packed + (k / 2 * 2 * pass.width));
    const auto widened = [=](size_t vector) HWY_ATTR {
      const auto bytes = hn::LoadU(kBytes, pairs + (vector * kLanes * sizeof(float)));
      return hn::BitCast(kF32, hn::TableLookupBytesOr0(bytes, pattern));
    };
    HWY_UNROLL(4)
    for (size_t vector = 0; vector < kVectors; vector += 2) {
      const Floats low = widened(vector);
      const Floats high = widened(vector + 1);
      if constexpr (kKeeps) {
        hn::Store(low, kF32, pass.strip + (k * kStrip));
        hn::Store(high, kF32, pass.strip + (k * kStrip) + kLanes);
      }
      sums.add(pass.left + k, vector, low, high);
    }
  }
  sums.write(pass);
}

template <size_t kRows>
HWY_NOINLINE void multiply_strip(const Pass& pass) {
  Sums<kRows, 2> sums(pass);
  const float* left = pass.left;
  const float* end = left + (2 * pass.pairs);
  HWY_UNROLL(4)
  for (const float* strip = pass.strip; left != end; ++left, strip += kStrip) {
    sums.add(left, 0, hn::Load(kF32, strip), hn::Load(kF32, strip + kLanes));
  }
  sums.write(pass);
}

struct Kernels {
  void (*first)(const Pass&);
  void (*later)(const Pass&);
};

// Indexed by the number of rows, less one.
constexpr auto kKernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{Kernels{.first = &multiply_packed<kIndex + 1, 2, true>,
                            .later = &multiply_strip<kIndex + 1>}...};
}(std::make_index_sequence<kMostRows>());

// With a few rows memory sets the pace, and a strip's sums would wait for each other.
constexpr size_t kWidest = std::min<size_t>(8, kPanelColumns / kLanes);
constexpr std::array kWideKernels = {std::pair(&multiply_packed<1, kWidest, false>, kWidest),
                                     std::pair(&multiply_packed<2, 4, false>, size_t{4})};

// Evenly, since a pass with one row takes nearly as long as a full one.
void multiply_rows(Pass pass, size_t rows) {
  const size_t passes = divide_up(rows, kMostRows);
  const size_t least = rows / passes;
  const size_t longer = rows % passes;
  for (size_t i = 0; i < passes; ++i) {
    const size_t count = least + (i < longer ? 1 : 0);
    (i == 0 ? kKernels[count - 1].first : kKernels[count - 1].later)(pass);
    pass.left += count * kPitch;
    pass.sums += count * pass.pitch;
  }
}

void multiply_panel(Pass pass, size_t rows, size_t columns) {
  const bool wide = rows <= kWideKernels.size() && pass.width == kPanelColumns;
  const size_t step = wide ? kWideKernels[rows - 1].second * kLanes : kStrip;
  for (size_t column = 0; column < columns; column += step) {
    wide ? kWideKernels[rows - 1].first(pass) : multiply_rows(pass, rows);
    pass.packed += 2 * step;
    pass.ahead += 2 * step * pass.pairs;
    pass.sums += step;
  }
}

// The part of each row from `first` on, with `depth` numbers.
void widen_slice(const Tile& tile, size_t first, size_t depth, float* to) {
  for (size_t k = first; k < first + depth;) {
    const size_t offset = tile.runs[k / tile.run_length] + (k % tile.run_length);
    const size_t count = std::min(tile.run_length - (k % tile.run_length), first + depth - k);
    for (size_t row = 0; row < tile.rows.size(); ++row) {
      if (row + 4 < tile.rows.size()) prefetch<Bf16>(tile.left, tile.rows[row + 4] + offset, count);
      widen<Bf16>(tile.left, tile.rows[row] + offset, 1, count, to + (row * kPitch) + k - first);
    }
    k += count;
  }
}

void multiply_tile(const Tile& tile) {
  Scratch scratch;
  float* strip = scratch.floats((kSlice * kStrip) + (tile.rows.size() * kPitch));
  float* left = strip + (kSlice * kStrip);
  const auto packed_at = [&](size_t k, size_t column) {
    return tile.right + panel_offset(tile.depth(), column) +
           (k * panel_width(tile.columns - column));
  };
  // An empty depth still takes one slice, which gives the zeros.
  const size_t slices = std::max<size_t>(1, divide_up(tile.depth(), kSlice));
  const size_t slice = 2 * divide_up(tile.depth(), 2 * slices);
  for (size_t i = 0; i < slices; ++i) {
    const size_t k = std::min(i * slice, tile.depth());
    const size_t depth = std::min(slice, tile.depth() - k);
    widen_slice(tile, k, depth, left);
    for (size_t column = 0; column < tile.columns; column += kPanelColumns) {
      const bool last = column + kPanelColumns >= tile.columns;
      multiply_panel(
          {.left = left,
           .packed = packed_at(k, column),
           .width = panel_width(tile.columns - column),
           .ahead = last ? packed_at(k + depth, 0) : packed_at(k, column + kPanelColumns),
           .strip = strip,
           .pairs = depth / 2,
           .sums = tile.sums + column,
           .pitch = tile.pitch,
           .first = i == 0 && !tile.accumulates},
          tile.rows.size(), std::min(kPanelColumns, tile.columns - column));
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(multiply_tile);

void multiply_widening(const Tile& tile) { HWY_DYNAMIC_DISPATCH(multiply_tile)(tile); }

}  // namespace mezzo::kernels
#endif
