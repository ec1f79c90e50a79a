#include "kernels/gemm/narrow.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/narrow.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kVectors = kPanelWidth / kLanes;

// Enough sums at once to hide the time that rounding takes.
constexpr size_t kRows = std::max<size_t>(1, 8 / kVectors);

template <size_t Rows>
HWY_INLINE void multiply_rows(const float* left, const float* panel, size_t depth, size_t step,
                              float* results) {
  Floats sums[Rows * kVectors];  // NOLINT(*-avoid-c-arrays): std::array drops the alignment.
  for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (size_t k = 0, pending = step; k < depth; ++k) {
    const bool rounds = --pending == 0 || k + 1 == depth;
    if (rounds) pending = step;
    HWY_UNROLL(8)
    for (size_t i = 0; i < Rows * kVectors; ++i) {
      const Floats right = hn::LoadU(kF32, panel + (k * kPanelWidth) + (i % kVectors * kLanes));
      const Floats sum = hn::MulAdd(splat(left[(i / kVectors * depth) + k]), right, sums[i]);
      sums[i] = rounds ? Fp16::round(sum) : sum;
    }
  }
  for (size_t i = 0; i < Rows * kVectors; ++i) hn::StoreU(sums[i], kF32, results + (i * kLanes));
}

void multiply(const float* left, size_t rows, const float* panel, size_t depth, size_t step,
              float* results) {
  size_t row = 0;
  for (; row + kRows <= rows; row += kRows)
    multiply_rows<kRows>(left + (row * depth), panel, depth, step, results + (row * kPanelWidth));
  for (; row < rows; ++row)
    multiply_rows<1>(left + (row * depth), panel, depth, step, results + (row * kPanelWidth));
}

void add_rounded(float* sums, const float* terms, size_t count) {
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    Fp32::store(Fp16::round(hn::Add(Fp32::load(sums, at), Fp32::load(terms, at))), sums, at);
  });
}

float sum(float* terms, size_t count, size_t lanes) {
  for (size_t next = lanes; next < count; next += lanes)
    add_rounded(terms, terms + next, std::min(lanes, count - next));
  for (size_t half = lanes / 2; half > 0; half /= 2) {
    if (half < count) add_rounded(terms, terms + half, std::min(half, count - half));
  }
  return count == 0 ? 0 : terms[0];
}

float round_one(float value) { return hn::GetLane(Fp16::round(splat(value))); }

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(multiply);
HWY_EXPORT(sum);
HWY_EXPORT(round_one);

void multiply_in_fp16(const float* left, std::size_t rows, const float* panel, std::size_t depth,
                      std::size_t step, float* results) {
  HWY_DYNAMIC_DISPATCH(multiply)(left, rows, panel, depth, step, results);
}

float sum_in_fp16(std::span<float> terms, std::size_t lanes) {
  return HWY_DYNAMIC_DISPATCH(sum)(terms.data(), terms.size(), lanes);
}

float round_to_fp16(float value) { return HWY_DYNAMIC_DISPATCH(round_one)(value); }

}  // namespace mezzo::kernels
#endif
