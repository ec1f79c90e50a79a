#pragma once

// The GPU's kernels, with their threads run one after another on the host.

#include "kernels/cuda/threads.h"
#include "kernels/trial.h"

namespace mezzo::kernels::cuda {

// Around a vector, a row of threads, and a block of each kernel.
inline constexpr std::array<size_t, 9> kSizes = {0, 1, 3, 4, 1023, 1025, 4096, 4101, 32770};

template <class Batch, class Thread>
void for_each_thread(const Batch& batch, const Thread& run) {
  for (std::uint32_t block = 0; block < batch.blocks(); ++block) {
    for (std::uint32_t thread = 0; thread < kThreads; ++thread) run(block, thread);
  }
}

inline double scan_on_host(std::span<const ScaledGradient> gradients) {
  double sum = 0;
  for_each_batch(gradients, [&](const auto& batch) {
    for_each_thread(batch, [&](auto... place) { sum += scan_by_thread(batch, place...); });
  });
  return sum;
}

inline void update_on_host(std::span<const Update> updates) {
  for_each_batch(updates, [](const auto& batch) {
    for_each_thread(batch, [&](auto... place) { update_by_thread(batch, place...); });
  });
}

inline void unscale_on_host(std::span<const Unscaling> jobs) {
  for_each_batch(jobs, [](const auto& batch) {
    for_each_thread(batch, [&](auto... place) { unscale_by_thread(batch, place...); });
  });
}

inline StepKernels kernels_on_host() {
  return {.scan = scan_on_host, .update = update_on_host, .unscale = unscale_on_host};
}

}  // namespace mezzo::kernels::cuda
