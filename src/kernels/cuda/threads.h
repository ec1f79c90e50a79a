#pragma once

// What one thread of a block does. Neighbouring threads take neighbouring vectors.

#include "kernels/cuda/batches.h"
#include "kernels/cuda/lanes.h"
// After the target that it is compiled for.
#include "kernels/step/jobs-inl.h"
#include "kernels/step/update-inl.h"

namespace mezzo::kernels::cuda {

inline constexpr std::uint32_t kThreads = 256;

// A view into a larger tensor, as DistributedDataParallel's gradients are, may not be.
template <class... Pointer>
HWY_INLINE bool are_aligned(Pointer... arrays) {
  return (reinterpret_cast<std::uintptr_t>(arrays) | ...) % sizeof(Floats) == 0;
}

// Takes `kAtOnce` vectors without a branch between them, so that their loads can overlap.
template <size_t kAtOnce, class Body>
HWY_INLINE void for_own_vectors(const Share& share, std::uint32_t thread, bool aligned,
                                const Body& body) {
  constexpr size_t kStride = kThreads * kLanes;
  size_t i = share.begin + (thread * kLanes);
  while (aligned && i + ((kAtOnce - 1) * kStride) + kLanes <= share.end) {
    for (size_t count = 0; count < kAtOnce; ++count, i += kStride) body(Whole{i});
  }
  for (; i < share.end; i += kStride) {
    body(Tail{.index = i, .count = share.end - i < kLanes ? share.end - i : kLanes});
  }
}

// Its part of the sum of the squares of the true gradients.
HWY_INLINE double scan_by_thread(const Batch<ScaledGradient>& batch, std::uint32_t block,
                                 std::uint32_t thread) {
  const Share share = batch.share_of(block);
  const ScaledGradient gradient = batch.jobs[share.job];
  const void* values = gradient.values.data;
  const auto sum_squares = [&](float factor) {
    Floats sums = splat(0);
    with_format(gradient.values.dtype, [&]<class Format>(Format) {
      for_own_vectors<4>(share, thread, are_aligned(values), [&](auto at) {
        const Floats value = hn::Mul(Format::load(values, at), splat(factor));
        sums = hn::MulAdd(value, value, sums);
      });
    });
    return static_cast<double>((sums.lane[0] + sums.lane[1]) + (sums.lane[2] + sums.lane[3]));
  };
  double sum = sum_squares(1);
  // The squares of finite numbers may have overflowed. Scaled down, no thread's can.
  if (sum == INFINITY) sum = sum_squares(0x1p-80F) * 0x1p160;
  return sum * gradient.multiplier * gradient.multiplier;
}

HWY_INLINE bool is_aligned(const Unscaling& job) {
  return are_aligned(job.gradient.values.data, job.result.data);
}
HWY_INLINE bool is_aligned(const Accumulation& job) {
  return are_aligned(job.sum.data, job.carry, job.addend);
}
HWY_INLINE bool is_aligned(const Conversion& job) {
  return are_aligned(job.from.data, job.to.data);
}
HWY_INLINE bool is_aligned(const MasterCopy& job) {
  return are_aligned(job.weights.visible.data, job.weights.master, job.values);
}

// Each takes its job by value, because a store may alias anything that lives in memory.
template <class Job>
HWY_INLINE void run_by_thread(const Job job, const Share& share, std::uint32_t thread) {
  const bool aligned = is_aligned(job);
  run_vectors(job, [&](const auto& body) { for_own_vectors<1>(share, thread, aligned, body); });
}

HWY_INLINE void run_by_thread(const Clip job, const Share& /*share*/, std::uint32_t thread) {
  if (thread == 0) job.run();
}

HWY_INLINE void run_by_thread(const Backup job, const Share& share, std::uint32_t thread) {
  job.run(share.begin + thread, share.end, kThreads);
}

HWY_INLINE bool is_aligned(const Operands& arrays) {
  return are_aligned(arrays.weights.visible.data, arrays.weights.master, arrays.gradient,
                     arrays.moments[0], arrays.moments[1], arrays.moments[2]);
}

template <class Rule>
HWY_INLINE void run_by_thread(UpdateJob<Rule, false> job, const Share& share,
                              std::uint32_t thread) {
  const Operands& arrays = job.operands;
  if (!apply_clip(arrays, job.coefficients)) return;
  const bool aligned = is_aligned(arrays);
  with_types(arrays, [&]<class Storage, class Gradient, class Format>(Storage, Gradient, Format) {
    for_own_vectors<1>(share, thread, aligned, [&](auto at) {
      update_vector<Storage, Gradient, Format>(job.coefficients, arrays, at);
    });
  });
}

inline constexpr std::uint32_t kWarpThreads = 32;
static_assert(kWarpThreads * kLanes == kCodesPerScale);

// The team of a block of codes is a warp. The caller acts for `kCount` of its threads: on a GPU for
// itself, and on a host for all. See `Alone`.
template <size_t kCount, class LargestInWarp>
struct Warp {
  static constexpr size_t kVectors = kCount;

  template <class Body>
  HWY_INLINE void for_own_vectors(const Body& body) const {
    for (size_t number = 0; number < kCount; ++number) {
      const size_t i = begin + ((member + number) * kLanes);
      if (aligned && i + kLanes <= end) {
        body(number, Whole{i});
      } else if (i < end) {
        body(number, Tail{.index = i, .count = end - i < kLanes ? end - i : kLanes});
      }
    }
  }
  [[nodiscard]] HWY_INLINE std::int32_t largest(Integers bits) const {
    return largest_in_warp(hn::ReduceMax(kI32, bits));
  }
  [[nodiscard]] HWY_INLINE bool leads() const { return member == 0; }

  size_t begin;
  size_t end;
  std::uint32_t member;
  bool aligned;
  LargestInWarp largest_in_warp;
};

// All the threads of a warp call `largest_in_warp` equally often, also those without elements.
template <size_t kCount, class Rule, class LargestInWarp>
HWY_INLINE void run_in_warp(UpdateJob<Rule, true> job, const Share& share, std::uint32_t thread,
                            const LargestInWarp& largest_in_warp) {
  const Operands& arrays = job.operands;
  if (!apply_clip(arrays, job.coefficients)) return;
  Warp<kCount, LargestInWarp> warp = {
      .begin = share.begin + (thread / kWarpThreads * kCodesPerScale),
      .end = share.end,
      .member = thread % kWarpThreads,
      .aligned = is_aligned(arrays),
      .largest_in_warp = largest_in_warp};
  for (; warp.begin < warp.end; warp.begin += kThreads * kLanes) {
    PendingMoments<Rule, decltype(warp)> pending;
    with_storage(arrays.weights, [&]<class Storage>(Storage) {
      update_block<Storage>(job.coefficients, arrays, warp, pending);
    });
    round_block(arrays, warp, pending);
  }
}

}  // namespace mezzo::kernels::cuda
