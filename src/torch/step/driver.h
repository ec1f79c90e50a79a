#pragma once

// The order of an optimizer's step, for Python and for LibTorch alike:
//
//   1. Evaluate the closure, if there is one.
//   2. Scan the gradients for overflow and norm, and move the loss scale.
//   3. Unless they have overflowed, update the weights. The update is fused if the optimizer has a
//      rule in kernels/step/rules. Otherwise the optimizer's own step runs on master parameters.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "torch/step/fused_step.h"

namespace mezzo {

// A tensor in an optimizer's state.
struct StateTensor {
  std::size_t parameter = 0;
  std::string name;
  at::Tensor tensor;
  at::Tensor scales;  // Of a moment in 8 bits, which is only ever replaced by a plain tensor.
};

// What the driver needs of an optimizer, for one step. Its parameters are numbered in the order of
// its groups.
class OptimizerView {
 public:
  struct RuleState {
    FusedStep::Moments moments;
    std::int64_t steps = 0;  // If the rule counts them.
  };

  OptimizerView() = default;
  OptimizerView(const OptimizerView&) = delete;
  OptimizerView& operator=(const OptimizerView&) = delete;
  virtual ~OptimizerView() = default;

  // Calls the user's closure, if there is one, and keeps the loss.
  virtual void evaluate() = 0;
  // Whether the optimizer's own step may call that closure several times, as that of LBFGS does.
  virtual bool reevaluates() = 0;
  // Runs work that is long or waits for a device, during which other threads should run.
  virtual void without_lock(const std::function<void()>& work) { work(); }

  // For the fused step.

  // The rule of each parameter, or none if another process updates it. Empty if it has no rule.
  virtual std::vector<std::optional<kernels::UpdateRule>> rules() = 0;
  virtual RuleState read_state(std::size_t parameter, const kernels::UpdateRule& rule) = 0;
  virtual void write_moments(std::size_t parameter, const kernels::UpdateRule& rule,
                             const FusedStep::Moments& moments) = 0;
  // Whether `count_step` can be taken back, so that the host need not wait for the check.
  virtual bool can_defer() = 0;
  // For the parameters whose moments were written. `deferred` may be null.
  virtual void count_step(DeferredCheck* deferred) = 0;

  // For its own step.

  // Those that this process updates.
  virtual std::vector<std::size_t> local_parameters() = 0;
  // Puts `tensors` in the places of the local parameters, and hands them their state.
  virtual void swap_parameters(const std::vector<at::Tensor>& tensors) = 0;
  // Also after either of the two was left halfway.
  virtual void restore_parameters() = 0;
  // The state whose type mezzo may change, while the parameters are in their places.
  virtual std::vector<StateTensor> state_tensors() = 0;
  virtual void replace_state_tensors(const std::vector<StateTensor>& tensors) = 0;
  // With `reevaluate`, the optimizer gets a closure that calls it. If that returns false, the step
  // is left at once. It must not be called once this has returned.
  virtual void own_step(const std::function<bool()>& reevaluate) = 0;
  virtual void save_state() = 0;
  virtual void restore_state() = 0;
};

// The optimizer is number `member` in `control`. Returns the check as the update got it, which
// may be a deferred one.
GradientCheck take_step(OptimizerView& optimizer, StepControl& control, std::size_t member,
                        const Measure& measure = {});

}  // namespace mezzo
