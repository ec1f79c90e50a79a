#pragma once

// mezzo's kernels, on whichever device a tensor is.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <utility>

#include "kernels/step/self_test.h"

namespace mezzo {

// True of the CPU, and of a GPU on which this build's kernels pass their self-test.
bool has_kernels(at::Device device);

// Like `fits_span`, but on any device that has kernels.
bool fits_jobs(const at::Tensor& tensor);

// On a GPU it uses torch's current stream, and does not wait.
void run_jobs(at::Device device, const kernels::Jobs& jobs);

// The scan does not wait either: its result is a double without dimensions, on the device.
at::Tensor queue_scan(at::Device device, std::span<const kernels::ScaledGradient> gradients);

// Those two as the self-test takes them.
kernels::StepKernels step_kernels(at::Device device);

// Whether `candidates` give on `device` what the CPU's kernels give. Warns if they do not.
bool passes_self_test(at::Device device, const kernels::StepKernels& candidates);

c10::Stream current_stream(at::Device device);

// Whether what is queued for `device` now goes into a CUDA graph, and runs only when that replays.
bool is_capturing(at::Device device);

// For memory that a graph needs between its replays, and that therefore cannot be the graph's own.
[[noreturn]] void refuse_capture_without_warm_up();

// Collects jobs, so that each device gets all of its own in one launch. None has run before `run`.
template <class Job>
class JobQueue {
 public:
  // `tensors` are the ones that the job points into and that nothing else may keep alive.
  void add(at::Device device, const Job& job, std::initializer_list<at::Tensor> tensors = {}) {
    auto* found = std::ranges::find(by_device_, device, &Entry::first);
    if (found == by_device_.end()) found = &by_device_.emplace_back(device, List());
    found->second.push_back(job);
    kept_alive_.append(tensors);
  }

  void run() {
    for (const auto& [device, jobs] : by_device_) {
      run_jobs(device, std::span<const Job>(jobs.data(), jobs.size()));
    }
    by_device_.clear();
    kept_alive_.clear();
  }

 private:
  using List = c10::SmallVector<Job, 3>;
  using Entry = std::pair<at::Device, List>;

  c10::SmallVector<Entry, 1> by_device_;
  c10::SmallVector<at::Tensor, 3> kept_alive_;
};

}  // namespace mezzo
