#pragma once

#include <array>
#include <cstdint>

#include "kernels/step/update.h"
#include "torch/devices.h"
#include "torch/step/moments.h"
#include "torch/step/step_control.h"

namespace mezzo {

// Whether the kernels can update all of `parameters`; if not, the optimizer's own step has to.
bool can_fuse(const Parameters& parameters);

// The type of a parameter's moments between steps, if they bear it. Unless the user has chosen
// one, that is bf16 beside a 16-bit weight without a master, and else fp32.
StateDtype wanted_moment_type(const StepControl& control, Parameter& parameter);

// Collects the updates of one optimizer's step, and applies them in one pass over memory.
class FusedStep {
 public:
  using Moments = std::array<StoredMoment, kernels::kMostMoments>;

  FusedStep(const StepControl& control, std::size_t member, GradientCheck check);

  // Adds the member's parameter number `index`, which has a gradient and has had `steps` updates.
  // Replaces the moments that are undefined, or not as the kernel needs them. Throws InputError
  // for one of another shape. Changes no values.
  void add(std::size_t index, const kernels::UpdateRule& rule, Moments& moments,
           std::int64_t steps);

  void run();

 private:
  const StepControl* control_;
  std::size_t member_;
  GradientCheck check_;
  JobQueue<kernels::Update> updates_;
};

}  // namespace mezzo
