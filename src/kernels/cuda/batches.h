#pragma once

// How the tensors of a step are dealt to launches, and cut into blocks.
//
// A launch carries the descriptions of its tensors in its own arguments, so that nothing is copied
// to the device or allocated for it. Each block finds its tensor there by bisection.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <variant>
#include <vector>

#include "kernels/step/coefficients.h"
#include "kernels/step/jobs.h"

namespace mezzo::kernels::cuda {

// Updates of 8-bit moments have a kernel of their own, so that the others keep their few registers.
template <class Rule, bool kCoded>
struct UpdateJob {
  Operands operands;
  Rule::Coefficients coefficients;
};

template <class Job>
inline constexpr bool kIsCoded = false;
template <class Rule>
inline constexpr bool kIsCoded<UpdateJob<Rule, true>> = true;

// The number of elements in each kind of job. A scan's job is a `ScaledGradient`.
constexpr std::size_t size_of(const ScaledGradient& job) { return job.values.size; }
constexpr std::size_t size_of(const Unscaling& job) { return job.result.size; }
constexpr std::size_t size_of(const Accumulation& job) { return job.sum.size; }
constexpr std::size_t size_of(const Conversion& job) { return job.to.size; }
constexpr std::size_t size_of(const MasterCopy& job) { return job.weights.visible.size; }
constexpr std::size_t size_of(const Backup& job) { return job.pair.size; }
template <class Rule, bool kCoded>
constexpr std::size_t size_of(const UpdateJob<Rule, kCoded>& job) {
  return job.operands.weights.visible.size;
}
// These two take one block each, whatever their data.
constexpr std::size_t size_of(const Clip& /*job*/) { return 1; }
constexpr std::size_t size_of(const Rollback& /*job*/) { return 1; }

template <class Job>
inline constexpr std::size_t kBlockSize = std::is_same_v<Job, ScaledGradient> ? 1 << 15 : 1 << 12;

// What CUDA allows for the arguments of a launch, from version 12.1 on.
inline constexpr std::size_t kMostArgumentBytes = 32764;

// The driver copies all the arguments, so the jobs that come a few at a time get little room.
template <class Job>
inline constexpr std::size_t kArgumentBytes =
    std::is_same_v<Job, Conversion> || std::is_same_v<Job, Accumulation> ||
            std::is_same_v<Job, Clip>
        ? 256
        : kMostArgumentBytes - 32;

inline constexpr std::size_t kMostBlocks = (std::size_t{1} << 31) - 1;

// The elements of one block.
struct Share {
  std::size_t job = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

template <class Job>
struct Batch {
  static constexpr std::size_t kCapacity =
      kArgumentBytes<Job> / (sizeof(Job) + sizeof(std::uint32_t));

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
    const std::size_t begin = (block - first_blocks[low]) * kBlockSize<Job>;
    const std::size_t rest = size_of(jobs[low]) - begin;
    return {.job = low,
            .begin = begin,
            .end = begin + (rest < kBlockSize<Job> ? rest : kBlockSize<Job>)};
  }
};

template <class Job>
using Batches = std::vector<Batch<Job>>;

// An empty tensor is left out, because a launch needs a block.
template <class Job>
void add_job(Batches<Job>& batches, const Job& job) {
  static_assert(sizeof(Batch<Job>) + sizeof(double*) <= kMostArgumentBytes);
  const std::size_t blocks = divide_up(size_of(job), kBlockSize<Job>);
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

template <class Job, class Launch>
void for_each_batch(std::span<const Job> jobs, const Launch& launch) {
  Batches<Job> batches;
  for (const Job& job : jobs) add_job(batches, job);
  for (const auto& batch : batches) launch(batch);
}

template <class Launch>
void for_each_batch(std::span<const Update> updates, const Launch& launch) {
  for_each_rule([&](const auto& kind) {
    using Rule = std::decay_t<decltype(kind)>;
    Batches<UpdateJob<Rule, false>> plain;
    Batches<UpdateJob<Rule, true>> coded;
    for (const Update& update : updates) {
      const Rule* rule = std::get_if<Rule>(&update.rule);
      if (rule == nullptr) continue;
      const auto add_to = [&](auto& batches) {
        add_job(batches,
                {.operands = operands_of(update), .coefficients = coefficients_of(*rule, update)});
      };
      update.moment_type == StateDtype::int8 ? add_to(coded) : add_to(plain);
    }
    for (const auto& batch : plain) launch(batch);
    for (const auto& batch : coded) launch(batch);
  });
}

template <class Launch>
void for_each_batch(const Jobs& jobs, const Launch& launch) {
  std::visit([&](auto of_one_kind) { for_each_batch(of_one_kind, launch); }, jobs);
}

// The number of doubles that a scan works in: its result, and the sum of each block.
inline std::size_t scan_memory(std::span<const ScaledGradient> gradients) {
  std::size_t blocks = 0;
  for (const ScaledGradient& gradient : gradients) {
    blocks += divide_up(gradient.values.size, kBlockSize<ScaledGradient>);
  }
  return 1 + blocks;
}

}  // namespace mezzo::kernels::cuda
