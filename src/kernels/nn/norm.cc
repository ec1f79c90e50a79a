#include "kernels/nn/norm.h"

#include <algorithm>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/norm.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// One row of the input, with its statistics.
template <class Format>
struct Row {
  HWY_INLINE Row(const Norm& norm, size_t row)
      : data(advanced<Format>(norm.input.data, row * norm.width)) {
    const auto width = static_cast<float>(norm.width);
    if (norm.centers) {
      mean = sum_over(norm.width, [&](auto at) HWY_ATTR { return centered(at); }) / width;
    }
    const auto square = [&](auto at) HWY_ATTR { return hn::Mul(centered(at), centered(at)); };
    inverse_deviation = 1 / std::sqrt((sum_over(norm.width, square) / width) + norm.epsilon);
  }

  [[nodiscard]] HWY_INLINE Floats centered(auto at) const {
    return hn::Sub(Format::load(data, at), splat(mean));
  }
  [[nodiscard]] HWY_INLINE Floats normalized(auto at) const {
    return hn::Mul(centered(at), splat(inverse_deviation));
  }

  const void* data;
  float mean = 0;
  float inverse_deviation = 1;
};

HWY_INLINE Floats load_or(const float* values, float otherwise, auto at) {
  return values == nullptr ? splat(otherwise) : Fp32::load(values, at);
}

void normalize_row(const Norm norm, size_t index, void* output) {
  with_format(norm.input.dtype, [&]<class Format>(Format) HWY_ATTR {
    const Row<Format> row(norm, index);
    void* to = advanced<Format>(output, index * norm.width);
    for_each_vector(0, norm.width, [=](auto at) HWY_ATTR {
      Format::store(
          hn::MulAdd(row.normalized(at), load_or(norm.weight, 1, at), load_or(norm.bias, 0, at)),
          to, at);
    });
  });
}

// Adds to the gradients of the weight and the bias.
void differentiate_row(const Norm norm, size_t index, const void* gradients,
                       const NormGradients results) {
  with_format(norm.input.dtype, [&]<class Format>(Format) HWY_ATTR {
    const Row<Format> row(norm, index);
    const void* gradient = advanced<Format>(gradients, index * norm.width);
    const auto weighted = [=](auto at) HWY_ATTR {
      return hn::Mul(Format::load(gradient, at), load_or(norm.weight, 1, at));
    };
    const auto aligned = [=](auto at)
                             HWY_ATTR { return hn::Mul(weighted(at), row.normalized(at)); };
    const auto width = static_cast<float>(norm.width);
    const Floats mean = splat(norm.centers ? sum_over(norm.width, weighted) / width : 0);
    const Floats along = splat(sum_over(norm.width, aligned) / width);
    void* to = advanced<Format>(results.input, index * norm.width);
    for_each_vector(0, norm.width, [=](auto at) HWY_ATTR {
      const Floats normalized = row.normalized(at);
      const Floats slope = Format::load(gradient, at);
      const Floats rest = hn::NegMulAdd(normalized, along, hn::Sub(weighted(at), mean));
      Format::store(hn::Mul(rest, splat(row.inverse_deviation)), to, at);
      Fp32::store(hn::MulAdd(slope, normalized, Fp32::load(results.weight, at)), results.weight,
                  at);
      Fp32::store(hn::Add(slope, Fp32::load(results.bias, at)), results.bias, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(normalize_row);
HWY_EXPORT(differentiate_row);

void normalize(const Norm& norm, void* output, const Threads& threads) {
  for_each_row(threads, norm.input.size / norm.width, norm.width,
               [&](size_t row) { HWY_DYNAMIC_DISPATCH(normalize_row)(norm, row, output); });
}

void normalize_backward(const Norm& norm, const void* gradient, const NormGradients& results,
                        const Threads& threads) {
  // Each group of rows has its own sums, which are then added in a fixed order.
  constexpr size_t kMostGroups = 64;
  const size_t rows = norm.input.size / norm.width;
  const size_t groups = std::min(divide_up(rows, 32), kMostGroups);
  std::vector<float> sums(groups * 2 * norm.width);
  for_each_task(threads, groups, [&](size_t group) {
    float* own = &sums[group * 2 * norm.width];
    const NormGradients partial = {.input = results.input, .weight = own, .bias = own + norm.width};
    for (size_t row = group * rows / groups; row < (group + 1) * rows / groups; ++row) {
      HWY_DYNAMIC_DISPATCH(differentiate_row)(norm, row, gradient, partial);
    }
  });
  std::fill_n(results.weight, norm.width, 0.0F);
  std::fill_n(results.bias, norm.width, 0.0F);
  for (size_t group = 0; group < groups; ++group) {
    const float* own = &sums[group * 2 * norm.width];
    for (size_t i = 0; i < norm.width; ++i) {
      results.weight[i] += own[i];
      results.bias[i] += own[norm.width + i];
    }
  }
}

}  // namespace mezzo::kernels
#endif
