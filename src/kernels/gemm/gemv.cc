#include "kernels/gemm/gemv.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/gemv.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// Some neighbouring columns of one product. `left` and `sums` are dense.
struct Strip {
  const float* left;
  const void* right;
  size_t stride;  // Between the contiguous lines of `right`.
  size_t rows;
  size_t columns;
  size_t depth;
  float* sums;
};

constexpr size_t kDotRows = 4;
constexpr size_t kDotColumns = 3;

template <class Format, size_t kRows>
void dot_tile(const Strip strip, size_t row, size_t column) {
  using Element = Format::Element;
  const size_t last = strip.columns - 1;
  std::array<const Element*, kDotColumns> lines;
  for (size_t j = 0; j < kDotColumns; ++j) {
    lines[j] =
        static_cast<const Element*>(strip.right) + (std::min(column + j, last) * strip.stride);
  }
  const size_t ahead = row == 0 && column + (3 * kDotColumns) <= last ? 2 * kDotColumns : 0;
  const float* left = strip.left + (row * strip.depth);
  std::array<Floats, kRows * kDotColumns> tile;
  HWY_UNROLL(12)
  for (size_t i = 0; i < tile.size(); ++i) tile[i] = hn::Zero(kF32);
  for_each_vector(0, strip.depth, [&](auto at) HWY_ATTR {
    std::array<Floats, kDotColumns> right;
    HWY_UNROLL(3)
    for (size_t j = 0; j < kDotColumns; ++j) {
      hwy::Prefetch(lines[j] + (ahead * strip.stride) + at.index);
      right[j] = Format::load(lines[j], at);
    }
    HWY_UNROLL(4)
    for (size_t i = 0; i < kRows; ++i) {
      const Floats factor = Fp32::load(left + (i * strip.depth), at);
      HWY_UNROLL(3)
      for (size_t j = 0; j < kDotColumns; ++j) {
        tile[(i * kDotColumns) + j] = hn::MulAdd(factor, right[j], tile[(i * kDotColumns) + j]);
      }
    }
  });
  HWY_UNROLL(12)
  for (size_t i = 0; i < tile.size(); ++i) {
    strip.sums[((row + (i / kDotColumns)) * strip.columns) +
               std::min(column + (i % kDotColumns), last)] = hn::ReduceSum(kF32, tile[i]);
  }
}

// The columns of `right` are contiguous, as in a linear layer.
template <class Format>
void sum_by_columns(const Strip& strip) {
  constexpr std::array kTiles = {&dot_tile<Format, 1>, &dot_tile<Format, 2>, &dot_tile<Format, 3>,
                                 &dot_tile<Format, kDotRows>};
  for (size_t column = 0; column < strip.columns; column += kDotColumns) {
    for (size_t row = 0; row < strip.rows; row += kDotRows) {
      kTiles[std::min(kDotRows, strip.rows - row) - 1](strip, row, column);
    }
  }
}

template <class Format, size_t kLines>
void add_lines(const Strip strip, size_t k) {
  const auto* lines = static_cast<const Format::Element*>(strip.right) + (k * strip.stride);
  for (size_t row = 0; row < strip.rows; ++row) {
    const size_t ahead = row == 0 && k + (2 * kLines) <= strip.depth ? kLines : 0;
    std::array<Floats, kLines> factors;
    HWY_UNROLL(8)
    for (size_t i = 0; i < kLines; ++i) factors[i] = splat(strip.left[(row * strip.depth) + k + i]);
    float* sums = strip.sums + (row * strip.columns);
    for_each_vector(0, strip.columns, [&](auto at) HWY_ATTR {
      Floats sum = Fp32::load(sums, at);
      HWY_UNROLL(8)
      for (size_t i = 0; i < kLines; ++i) {
        hwy::Prefetch(lines + ((i + ahead) * strip.stride) + at.index);
        sum = hn::MulAdd(factors[i], Format::load(lines + (i * strip.stride), at), sum);
      }
      Fp32::store(sum, sums, at);
    });
  }
}

// The rows of `right` are contiguous.
template <class Format>
void sum_by_rows(const Strip& strip) {
  constexpr size_t kLines = 8;
  std::fill_n(strip.sums, strip.rows * strip.columns, 0.0F);
  size_t k = 0;
  for (; k + kLines <= strip.depth; k += kLines) add_lines<Format, kLines>(strip, k);
  for (; k < strip.depth; ++k) add_lines<Format, 1>(strip, k);
}

void multiply_strip(const Gemm& gemm, size_t matrix, size_t column, size_t columns) {
  Scratch scratch;
  float* left = scratch.floats((gemm.rows * (gemm.depth + columns)) + columns);
  float* sums = left + (gemm.rows * gemm.depth);
  float* extra = sums + (gemm.rows * columns);
  const auto widen_row = [&](const Matrices& m, size_t row, size_t first, size_t count, float* to) {
    widen(m.dtype, m.data, m.offset(matrix, row, first), m.column_stride, count, to);
  };
  for (size_t row = 0; row < gemm.rows; ++row) {
    widen_row(gemm.left, row, 0, gemm.depth, left + (row * gemm.depth));
  }
  with_format(gemm.right.dtype, [&]<class Format>(Format) HWY_ATTR {
    const bool by_columns = gemm.right.row_stride == 1;
    const Strip strip = {
        .left = left,
        .right = advanced<Format>(gemm.right.data, gemm.right.offset(matrix, 0, column)),
        .stride = by_columns ? gemm.right.column_stride : gemm.right.row_stride,
        .rows = gemm.rows,
        .columns = columns,
        .depth = gemm.depth,
        .sums = sums};
    by_columns ? sum_by_columns<Format>(strip) : sum_by_rows<Format>(strip);
  });
  std::fill_n(extra, columns, 0.0F);
  for (size_t row = 0; row < gemm.rows; ++row, sums += columns) {
    if (gemm.addend.data != nullptr) widen_row(gemm.addend, row, column, columns, extra);
    for_each_vector(0, columns, [&](auto at) HWY_ATTR {
      const Floats addend = hn::Mul(Fp32::load(extra, at), splat(gemm.beta));
      Fp32::store(hn::MulAdd(Fp32::load(sums, at), splat(gemm.alpha), addend), sums, at);
    });
    narrow(sums, columns, gemm.result.dtype, gemm.result.data,
           (((matrix * gemm.rows) + row) * gemm.columns) + column);
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(multiply_strip);

bool suits_gemv(const Gemm& gemm) {
  // Longer sums are added slice by slice, which is more exact and needs no copy of a whole row.
  if (gemm.depth > size_t{1} << 15) return false;
  // A dot product ends with a sum across lanes, which only a long one repays.
  if (gemm.right.row_stride == 1) return gemm.rows <= (gemm.depth < 256 ? 4U : 24U);
  return gemm.right.column_stride == 1 && gemm.rows <= 3;
}

void gemv(const Gemm& gemm, const Threads& threads) {
  constexpr size_t kWidest = 1536;
  constexpr size_t kStep = 48;  // Whole tiles and whole vectors.
  const size_t sharers = divide_up(threads.count, gemm.batch);
  const size_t wanted = divide_up(divide_up(gemm.columns, kWidest), sharers) * sharers;
  const size_t width = divide_up(divide_up(gemm.columns, wanted), kStep) * kStep;
  const size_t strips = divide_up(gemm.columns, width);
  for_each_task(threads, gemm.batch * strips, [&](size_t task) {
    const size_t column = task % strips * width;
    HWY_DYNAMIC_DISPATCH(multiply_strip)(gemm, task / strips, column,
                                         std::min(width, gemm.columns - column));
  });
}

}  // namespace mezzo::kernels
#endif
