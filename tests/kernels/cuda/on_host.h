#pragma once

// The GPU's kernels, with their threads run one after another on the host.

#include <algorithm>
#include <numeric>

#include "kernels/cuda/threads.h"
#include "kernels/step/self_test.h"

namespace mezzo::kernels::cuda {

// Around a vector, a row of threads, and a block of each kernel.
inline constexpr std::array<size_t, 9> kSizes = {0, 1, 3, 4, 1023, 1025, 4096, 4101, 32770};

// Threads past the end of a short share have nothing to do, and are most of a tiny tensor's time.
inline std::uint32_t busy_threads(const Share& share, size_t elements_each) {
  return std::min<size_t>(kThreads, divide_up(share.end - share.begin, elements_each) + 1);
}

inline void scan_blocks(const Batch<ScaledGradient>& batch, double* sums) {
  for (std::uint32_t block = 0; block < batch.blocks(); ++block) {
    const std::uint32_t threads = busy_threads(batch.share_of(block), kLanes);
    sums[block] = 0;
    for (std::uint32_t i = 0; i < threads; ++i) sums[block] += scan_by_thread(batch, block, i);
  }
}

template <class Job>
void run_blocks(const Batch<Job>& batch) {
  for (std::uint32_t block = 0; block < batch.blocks(); ++block) {
    const Share share = batch.share_of(block);
    if constexpr (std::is_same_v<Job, Rollback>) {
      batch.jobs[share.job].run();  // Its threads wait for each other, so they cannot take turns.
    } else if constexpr (kIsCoded<Job>) {
      for (std::uint32_t first = 0; first < kThreads; first += kWarpThreads) {
        run_in_warp<kWarpThreads>(batch.jobs[share.job], share, first, std::identity());
      }
    } else {
      const std::uint32_t threads = busy_threads(share, std::is_same_v<Job, Backup> ? 1 : kLanes);
      for (std::uint32_t i = 0; i < threads; ++i) run_by_thread(batch.jobs[share.job], share, i);
    }
  }
}

inline double scan_on_host(std::span<const ScaledGradient> gradients) {
  double total = 0;
  for_each_batch(gradients, [&](const auto& batch) {
    std::vector<double> sums(batch.blocks());
    scan_blocks(batch, sums.data());
    total = std::accumulate(sums.begin(), sums.end(), total);
  });
  return total;
}

inline StepKernels kernels_on_host() {
  return {.scan = scan_on_host, .run = [](const Jobs& jobs) {
            for_each_batch(jobs, [](const auto& batch) { run_blocks(batch); });
          }};
}

}  // namespace mezzo::kernels::cuda
