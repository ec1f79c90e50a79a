#include "kernels/nn/reductions.h"

#include <algorithm>
#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/reductions.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/nn/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

float mean_of(const float* row, size_t width) {
  return sum_over(width, [=](auto at) HWY_ATTR { return Fp32::load(row, at); }) /
         static_cast<float>(width);
}

void standardize(float* row, size_t width, float mean, float epsilon) {
  const auto centered = [=](auto at) HWY_ATTR { return hn::Sub(Fp32::load(row, at), splat(mean)); };
  const float squares =
      sum_over(width, [=](auto at) HWY_ATTR { return hn::Mul(centered(at), centered(at)); });
  const Floats factor = splat(1 / std::sqrt((squares / static_cast<float>(width)) + epsilon));
  for_each_vector(0, width,
                  [=](auto at) HWY_ATTR { Fp32::store(hn::Mul(centered(at), factor), row, at); });
}

void reduce_each(RowReduction reduction, const Matrices& from, size_t rows, size_t width,
                 float epsilon, float* to) {
  for (size_t i = 0; i < rows; ++i, to += std::max<size_t>(width, 1)) {
    widen(from.dtype, from.data, i * from.row_stride, from.column_stride, width, to);
    if (reduction == RowReduction::softmax) {
      softmax(to, width, std::numeric_limits<float>::quiet_NaN());
    } else if (reduction == RowReduction::mean) {
      *to = width == 0 ? 0 : mean_of(to, width);
    } else {
      standardize(to, width, reduction == RowReduction::rescale ? 0 : mean_of(to, width), epsilon);
    }
  }
}

// to = factor * the fold of `step(so far, pixel, tap, at)` over the taps.
HWY_INLINE void fold(const Pixels pixels, float start, float factor, float* to, const auto& step) {
  with_format(pixels.dtype, [&]<class Format>(Format) HWY_ATTR {
    for_each_vector(0, pixels.channels, [&](auto at) HWY_ATTR {
      Floats total = splat(start);
      for (const Tap& tap : pixels.taps) {
        total = step(total, Format::load(advanced<Format>(pixels.data, tap.offset), at), tap, at);
      }
      Fp32::store(hn::Mul(total, splat(factor)), to, at);
    });
  });
}

void fold_largest(const Pixels& pixels, float* to) {
  fold(pixels, kMinusInfinity, 1, to, [](Floats total, Floats pixel, const Tap&, auto) HWY_ATTR {
    return hn::IfThenElse(hn::Or(hn::Gt(pixel, total), hn::IsNaN(pixel)), pixel, total);
  });
}

void fold_sum(const Pixels& pixels, float factor, float* to) {
  fold(pixels, 0, factor, to,
       [](Floats total, Floats pixel, const Tap&, auto) HWY_ATTR { return hn::Add(total, pixel); });
}

void fold_weighted(const Pixels& pixels, float* to) {
  fold(pixels, 0, 1, to, [](Floats total, Floats pixel, const Tap& tap, auto at) HWY_ATTR {
    return hn::MulAdd(pixel, Fp32::load(tap.weights, at), total);
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(reduce_each);
HWY_EXPORT(fold_largest);
HWY_EXPORT(fold_sum);
HWY_EXPORT(fold_weighted);

void reduce_rows(RowReduction reduction, const Matrices& from, size_t rows, size_t width,
                 float epsilon, float* to) {
  HWY_DYNAMIC_DISPATCH(reduce_each)(reduction, from, rows, width, epsilon, to);
}

void largest_of_pixels(const Pixels& pixels, float* to) {
  HWY_DYNAMIC_DISPATCH(fold_largest)(pixels, to);
}

void average_pixels(const Pixels& pixels, size_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(fold_sum)(pixels, count == 0 ? 0 : 1 / static_cast<float>(count), to);
}

void weigh_pixels(const Pixels& pixels, float* to) {
  HWY_DYNAMIC_DISPATCH(fold_weighted)(pixels, to);
}

}  // namespace mezzo::kernels
#endif
