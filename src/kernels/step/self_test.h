#pragma once

// Two steps on made-up tensors in every format and under every rule, and every other kind of job.
// By these a device's kernels are compared with the CPU's.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "kernels/step/jobs.h"

namespace mezzo::kernels {

struct StepKernels {
  std::function<double(std::span<const ScaledGradient>)> scan;
  std::function<void(const Jobs&)> run;
};

class SelfTest {
 public:
  struct Outcome {
    std::vector<std::byte> memory;
    double sum_of_squares = 0;

    // Every byte must be the same, also between the tensors. The sums may differ by rounding.
    [[nodiscard]] bool agrees_with(const Outcome& other) const;
  };

  // Each kind of update gets a tensor of each size. One tensor in three is not aligned, and
  // two in eleven are clipped or skipped from the device's memory.
  explicit SelfTest(std::span<const std::size_t> sizes);
  SelfTest(const SelfTest&) = delete;
  SelfTest& operator=(const SelfTest&) = delete;

  // Holds all the tensors.
  [[nodiscard]] const std::vector<std::byte>& memory() const { return memory_; }

  // Works in `copy`, a copy of `memory` on the kernels' device. Returns the scan's result.
  double run_in(void* copy, const StepKernels& kernels) const;
  [[nodiscard]] Outcome run_on_host(const StepKernels& kernels) const;

 private:
  std::vector<std::byte> memory_;
  std::vector<Update> updates_;
  std::size_t spares_ = 0;  // Where the arrays for the other jobs begin.
};

}  // namespace mezzo::kernels
