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

void standardize(float* row, size_t width, bool centers, float epsilon) {
  const auto count = static_cast<float>(width);
  const float mean =
      centers ? sum_over(width, [=](auto at) HWY_ATTR { return Fp32::load(row, at); }) / count : 0;
  const auto centered = [=](auto at) HWY_ATTR { return hn::Sub(Fp32::load(row, at), splat(mean)); };
  const float squares =
      sum_over(width, [=](auto at) HWY_ATTR { return hn::Mul(centered(at), centered(at)); });
  const Floats factor = splat(1 / std::sqrt((squares / count) + epsilon));
  for_each_vector(0, width,
                  [=](auto at) HWY_ATTR { Fp32::store(hn::Mul(centered(at), factor), row, at); });
}

void normalize_each(Normalization normalization, const WidenedRows& rows, float epsilon) {
  const Matrices& from = rows.from;
  for (size_t i = 0; i < rows.rows; ++i) {
    float* to = rows.to + (i * rows.pitch);
    if (from.data != rows.to)
      widen(from.dtype, from.data, i * from.row_stride, 1, rows.columns, to);
    if (normalization == Normalization::softmax) {
      softmax(to, rows.columns, std::numeric_limits<float>::quiet_NaN());
    } else {
      standardize(to, rows.columns, normalization == Normalization::standardize, epsilon);
    }
  }
}

template <Reduction kReduction>
struct Fold {
  static constexpr bool kAdds =
      kReduction == Reduction::sum || kReduction == Reduction::sum_of_squares;
  static constexpr float kStart =
      kAdds ? 0 : (kReduction == Reduction::max ? 1 : -1) * kMinusInfinity;

  static HWY_INLINE Floats term(Floats x, Floats center) {
    if constexpr (kReduction != Reduction::sum_of_squares) return x;
    return hn::Mul(hn::Sub(x, center), hn::Sub(x, center));
  }
  static HWY_INLINE Floats join(Floats a, Floats b) {
    if constexpr (kAdds) return hn::Add(a, b);
    return kReduction == Reduction::max ? larger(a, b) : smaller(a, b);
  }
  static HWY_INLINE float total(Floats lanes) {
    if constexpr (kAdds) return hn::ReduceSum(kF32, lanes);
    if (!hn::AllFalse(kF32, hn::IsNaN(lanes))) return std::numeric_limits<float>::quiet_NaN();
    return kReduction == Reduction::max ? hn::ReduceMax(kF32, lanes) : hn::ReduceMin(kF32, lanes);
  }

  // Of `term_at(i)` for each i below `count`, in four chains that do not wait for each other.
  static HWY_INLINE Floats over(size_t count, const auto& term_at) {
    std::array<Floats, 4> chains;
    chains.fill(splat(kStart));
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
      HWY_UNROLL(4)
      for (size_t j = 0; j < 4; ++j) chains[j] = join(chains[j], term_at(i + j));
    }
    for (; i < count; ++i) chains[0] = join(chains[0], term_at(i));
    return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
  }
};

template <Reduction kReduction, class Format>
void reduce(const Matrices& from, size_t depth, size_t columns, const float* centers, float* to) {
  using Rule = Fold<kReduction>;
  if (from.column_stride == 1 && columns > 1) {
    for_each_vector(0, columns, [&](auto at) HWY_ATTR {
      const Floats center = centers == nullptr ? splat(0) : Fp32::load(centers, at);
      const auto term_at = [=](size_t i) HWY_ATTR {
        return Rule::term(Format::load(advanced<Format>(from.data, i * from.row_stride), at),
                          center);
      };
      Fp32::store(Rule::over(depth, term_at), to, at);
    });
    return;
  }
  for (size_t column = 0; column < columns; ++column) {
    const void* numbers = advanced<Format>(from.data, column * from.column_stride);
    const Floats center = splat(centers == nullptr ? 0 : centers[column]);
    const Floats most = Rule::over(depth / kLanes, [=](size_t i) HWY_ATTR {
      return Rule::term(Format::load(numbers, Whole{i * kLanes}), center);
    });
    const Tail rest = {.index = depth / kLanes * kLanes, .count = depth % kLanes};
    to[column] = Rule::total(Rule::join(
        most, rest.padded(Rule::term(Format::load(numbers, rest), center), Rule::kStart)));
  }
}

void reduce_each(Reduction reduction, const Matrices& from, size_t depth, size_t columns,
                 const float* centers, float* to) {
  with_format(from.dtype, [&]<class Format>(Format) HWY_ATTR {
    using enum Reduction;
    static constexpr std::array kKernels = {reduce<sum, Format>, reduce<sum_of_squares, Format>,
                                            reduce<max, Format>, reduce<min, Format>};
    kKernels.at(static_cast<size_t>(reduction))(from, depth, columns, centers, to);
  });
}

void blend(const Matrices& from, std::span<const size_t> rows, const float* weights, size_t columns,
           float* to) {
  with_format(from.dtype, [=]<class Format>(Format) HWY_ATTR {
    for_each_vector(0, columns, [=](auto at) HWY_ATTR {
      Floats sum = splat(0);
      for (size_t i = 0; i < rows.size(); ++i) {
        const Floats row = Format::load(advanced<Format>(from.data, rows[i] * from.row_stride), at);
        sum = hn::MulAdd(row, splat(weights[i]), sum);
      }
      Fp32::store(sum, to, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(normalize_each);
HWY_EXPORT(reduce_each);
HWY_EXPORT(blend);

void normalize_rows(Normalization normalization, const WidenedRows& rows, float epsilon) {
  HWY_DYNAMIC_DISPATCH(normalize_each)(normalization, rows, epsilon);
}

void reduce_columns(Reduction reduction, const Matrices& from, size_t depth, size_t columns,
                    const float* centers, float* to) {
  HWY_DYNAMIC_DISPATCH(reduce_each)(reduction, from, depth, columns, centers, to);
}

void blend_rows(const Matrices& from, std::span<const size_t> rows, const float* weights,
                size_t columns, float* to) {
  HWY_DYNAMIC_DISPATCH(blend)(from, rows, weights, columns, to);
}

}  // namespace mezzo::kernels
#endif
