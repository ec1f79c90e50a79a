#pragma once

// Note [Steps that do not wait]
// Reading the scan's result would make the host wait for the whole backward pass, and the GPU then
// for the host. So the GPU decides for itself whether to skip and how far to clip, while a copy of
// the result travels to the host. The host takes the step for applied, and learns the truth when
// it next needs it: to scale a loss or to step, by which time it has queued another forward pass.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <vector>

namespace mezzo {

class DeferredCheck {
 public:
  // `sum_of_squares` is a double without dimensions.
  DeferredCheck(const at::Tensor& sum_of_squares, double max_grad_norm);

  // On the device: the float that `kernels::Update::clip` points to.
  [[nodiscard]] const at::Tensor& clip() const { return clip_; }

  // An optimizer's count of steps on the host, which has gone up by one for this step.
  void add_counter(at::Tensor counter) { counters_.push_back(std::move(counter)); }

  // Returns the sum of squares, and takes the counts back if the step was skipped. Call it once.
  double await();

 private:
  at::Tensor clip_;
  at::Tensor on_host_;
  std::optional<c10::Event> copied_;
  std::vector<at::Tensor> counters_;
};

// True of a GPU that has kernels.
bool defers_checks(at::Device device);

// For tests: makes it true of the CPU too, for the whole process.
void force_deferred_checks(bool force);

}  // namespace mezzo
