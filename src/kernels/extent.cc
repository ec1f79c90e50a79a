#include "kernels/extent.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/extent.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// The values are multiplied by `factor` before they are squared.
template <class Format>
Extent measure(const void* values, float factor, const Chunk& chunk) {
  const Floats infinity = splat(std::numeric_limits<float>::infinity());
  Floats lowest = infinity;
  Floats highest = hn::Neg(infinity);
  Floats smallest = infinity;
  Floats squares = hn::Zero(kF32);
  size_t count = 0;
  for_each_vector(chunk.begin, chunk.end, [&](auto at) HWY_ATTR {
    const Floats value = Format::load(values, at);
    const Floats magnitude = hn::Abs(value);
    auto finite = hn::Lt(magnitude, infinity);
    if constexpr (requires { at.count; }) finite = hn::And(finite, hn::FirstN(kF32, at.count));
    const auto nonzero = hn::And(finite, hn::Ne(value, hn::Zero(kF32)));
    lowest = hn::Min(lowest, hn::IfThenElse(finite, value, infinity));
    highest = hn::Max(highest, hn::IfThenElse(finite, value, hn::Neg(infinity)));
    smallest = hn::Min(smallest, hn::IfThenElse(nonzero, magnitude, infinity));
    const Floats scaled = hn::IfThenElseZero(finite, hn::Mul(value, splat(factor)));
    squares = hn::MulAdd(scaled, scaled, squares);
    count += hn::CountTrue(kF32, finite);
  });
  return {.lowest = hn::ReduceMin(kF32, lowest),
          .highest = hn::ReduceMax(kF32, highest),
          .smallest = hn::ReduceMin(kF32, smallest),
          .sum_of_squares = static_cast<double>(hn::ReduceSum(kF32, squares)) / factor / factor,
          .finite = count,
          .not_finite = chunk.end - chunk.begin - count};
}

Extent chunk_extent(const ConstSpan values, const Chunk& chunk) {
  return with_format(values.dtype, [&]<class Format>(Format) HWY_ATTR {
    const Extent extent = measure<Format>(values.data, 1, chunk);
    const double largest = largest_magnitude(extent);
    if (largest == 0 || (largest > 0x1p-40 && largest < 0x1p40)) return extent;
    // The squares may have left fp32's range.
    return measure<Format>(values.data, largest > 1 ? 0x1p-80F : 0x1p90F, chunk);
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(chunk_extent);

Extent extent_of(ConstSpan values) {
  Extent extent;
  for (size_t begin = 0; begin < values.size; begin += kChunkSize) {
    const Chunk chunk = {.begin = begin, .end = std::min(values.size, begin + kChunkSize)};
    extent = merged(extent, HWY_DYNAMIC_DISPATCH(chunk_extent)(values, chunk));
  }
  return extent;
}

Extent merged(const Extent& a, const Extent& b) {
  return {.lowest = std::min(a.lowest, b.lowest),
          .highest = std::max(a.highest, b.highest),
          .smallest = std::min(a.smallest, b.smallest),
          .sum_of_squares = a.sum_of_squares + b.sum_of_squares,
          .finite = a.finite + b.finite,
          .not_finite = a.not_finite + b.not_finite};
}

double largest_magnitude(const Extent& extent) {
  return extent.finite == 0 ? 0 : std::max(std::abs(extent.lowest), std::abs(extent.highest));
}

}  // namespace mezzo::kernels
#endif
