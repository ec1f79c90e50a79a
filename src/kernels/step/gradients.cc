#include "kernels/step/gradients.h"

#include <cmath>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step/gradients.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/jobs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// The sum of the squares of `values` times `factor`.
template <class Format, bool kScaled>
double sum_squares(const void* values, float factor, const Chunk& chunk) {
  const auto add_square = [&](Floats& sum, auto at) HWY_ATTR {
    const Floats loaded = Format::load(values, at);
    const Floats value = kScaled ? hn::Mul(loaded, splat(factor)) : loaded;
    sum = hn::MulAdd(value, value, sum);
  };
  // Four sums hide the latency of the additions.
  Floats a = hn::Zero(kF32);
  Floats b = a;
  Floats c = a;
  Floats d = a;
  size_t i = chunk.begin;
  for (; i + (4 * kLanes) <= chunk.end; i += 4 * kLanes) {
    add_square(a, Whole{i});
    add_square(b, Whole{i + kLanes});
    add_square(c, Whole{i + (2 * kLanes)});
    add_square(d, Whole{i + (3 * kLanes)});
  }
  for_each_vector(i, chunk.end, [&](auto at) HWY_ATTR { add_square(a, at); });
  return hn::ReduceSum(kF32, hn::Add(hn::Add(a, b), hn::Add(c, d)));
}

double scan_chunk(const ConstSpan values, const Chunk& chunk) {
  return with_format(values.dtype, [&]<class Format>(Format) HWY_ATTR {
    const double sum = sum_squares<Format, false>(values.data, 1, chunk);
    if (!std::isinf(sum)) return sum;
    // The squares of finite numbers may have overflowed. Scaled down, no chunk's can.
    return sum_squares<Format, true>(values.data, 0x1p-80F, chunk) * 0x1p160;
  });
}

void unscale_chunk(const Unscaling job, const Chunk& chunk) { run_chunk(job, chunk); }

void accumulate_chunk(const Accumulation job, const Chunk& chunk) { run_chunk(job, chunk); }

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(scan_chunk);
HWY_EXPORT(unscale_chunk);
HWY_EXPORT(accumulate_chunk);

double scan_gradients(std::span<const ScaledGradient> gradients, const Threads& threads) {
  std::vector<size_t> sizes;
  sizes.reserve(gradients.size());
  for (const ScaledGradient& gradient : gradients) sizes.push_back(gradient.values.size);
  // Summed in order afterwards, so that the result does not depend on the threads.
  std::vector<double> sums(count_chunks(sizes));
  for_each_chunk(threads, sizes, [&](const Chunk& chunk) {
    const auto& [values, multiplier] = gradients[chunk.array];
    sums[chunk.number] = HWY_DYNAMIC_DISPATCH(scan_chunk)(values, chunk) * multiplier * multiplier;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void unscale_gradients(std::span<const Unscaling> jobs, const Threads& threads) {
  std::vector<size_t> sizes;
  sizes.reserve(jobs.size());
  for (const Unscaling& job : jobs) sizes.push_back(job.result.size);
  for_each_chunk(threads, sizes, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(unscale_chunk)(jobs[chunk.array], chunk);
  });
}

void accumulate_gradient(const Accumulation& job, const Threads& threads) {
  for_each_chunk(threads, job.sum.size,
                 [&](const Chunk& chunk) { HWY_DYNAMIC_DISPATCH(accumulate_chunk)(job, chunk); });
}

}  // namespace mezzo::kernels
#endif
