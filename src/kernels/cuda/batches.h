#pragma once

// How the tensors of a step are dealt to launches, and cut into blocks.
//
// A launch carries the descriptions of its tensors in its own arguments, so that nothing is copied
// to the device or allocated for it. Each block finds its tensor there by bisection.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "kernels/coefficients.h"

namespace mezzo::kernels::cuda {

struct ScanJob {
  static constexpr std::size_t kBlockSize = 1 << 15;

  ScaledGradient gradient;

  [[nodiscard]] constexpr std::size_t size() const { return gradient.values.size; }
};

struct UnscaleJob {
  static constexpr std::size_t kBlockSize = 1 << 13;

  Unscaling unscaling;

  [[nodiscard]] constexpr std::size_t size() const { return unscaling.result.size; }
};

template <class Coefficients>
struct UpdateJob {
  static constexpr std::size_t kBlockSize = 1 << 12;

  Operands operands;
  Coefficients coefficients;

  [[nodiscard]] constexpr std::size_t size() const { return operands.weights.visible.size; }
};

// What every GPU allows for the arguments of a launch, less room for a pointer and a count.
inline constexpr std::size_t kArgumentBytes = 4096 - 32;
inline constexpr std::size_t kMostBlocks = (std::size_t{1} << 31) - 1;

// The elements of one block.
struct Share {
  std::size_t job = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

template <class Job>
struct Batch {
  static constexpr std::size_t kCapacity = kArgumentBytes / (sizeof(Job) + sizeof(std::uint32_t));

  std::array<Job, kCapacity> jobs = {};
  std::array<std::uint32_t, kCapacity + 1> first_blocks = {};
  std::uint32_t count = 0;

  [[nodiscard]] constexpr std::uint32_t blocks() const { return first_blocks[count]; }

  [[nodiscard]] constexpr Share share_of(std::uint32_t block) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = count; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      (first_blocks[middle] <= block ? low : high) = middle;
    }
    const std::size_t begin = (block - first_blocks[low]) * Job::kBlockSize;
    const std::size_t rest = jobs[low].size() - begin;
    return {.job = low,
            .begin = begin,
            .end = begin + (rest < Job::kBlockSize ? rest : Job::kBlockSize)};
  }
};

static_assert(sizeof(Batch<ScanJob>) + sizeof(double*) <= 4096);
static_assert(sizeof(Batch<UnscaleJob>) <= 4096);
static_assert(sizeof(Batch<UpdateJob<AdamCoefficients>>) <= 4096);

template <class Job>
using Batches = std::vector<Batch<Job>>;

// An empty tensor is left out, because a launch needs a block.
template <class Job>
void add_job(Batches<Job>& batches, const Job& job) {
  const std::size_t blocks = divide_up(job.size(), Job::kBlockSize);
  if (blocks == 0) return;
  if (batches.empty() || batches.back().count == Batch<Job>::kCapacity ||
      batches.back().blocks() + blocks > kMostBlocks) {
    batches.emplace_back();
  }
  Batch<Job>& batch = batches.back();
  batch.jobs[batch.count] = job;
  batch.first_blocks[batch.count + 1] = batch.blocks() + static_cast<std::uint32_t>(blocks);
  ++batch.count;
}

template <class Launch>
void for_each_batch(std::span<const ScaledGradient> gradients, const Launch& launch) {
  Batches<ScanJob> batches;
  for (const ScaledGradient& gradient : gradients) add_job(batches, {gradient});
  for (const auto& batch : batches) launch(batch);
}

template <class Launch>
void for_each_batch(std::span<const Unscaling> jobs, const Launch& launch) {
  Batches<UnscaleJob> batches;
  for (const Unscaling& job : jobs) add_job(batches, {job});
  for (const auto& batch : batches) launch(batch);
}

template <class Launch>
void for_each_batch(std::span<const Update> updates, const Launch& launch) {
  Batches<UpdateJob<SgdCoefficients>> by_sgd;
  Batches<UpdateJob<AdamCoefficients>> by_adam;
  for (const Update& update : updates) {
    const Operands operands = operands_of(update);
    if (const auto* sgd = std::get_if<Sgd>(&update.rule)) {
      add_job(by_sgd, {.operands = operands, .coefficients = coefficients(*sgd, update)});
    } else {
      add_job(by_adam, {.operands = operands,
                        .coefficients = coefficients(std::get<Adam>(update.rule), update)});
    }
  }
  for (const auto& batch : by_sgd) launch(batch);
  for (const auto& batch : by_adam) launch(batch);
}

}  // namespace mezzo::kernels::cuda
