#pragma once

// LibTorch's optimizers, as the driver of a step sees them.

#include <torch/optim/optimizer.h>

#include <map>
#include <string_view>

#include "torch/step/moments.h"
#include "torch/step/step_control.h"

namespace mezzo {

// The optimizer is member 0 of `control`.
void take_step(torch::optim::Optimizer& optimizer, StepControl& control,
               const torch::optim::Optimizer::LossClosure& closure);

// Where a parameter's state has its moments, under Python's names for them, and its count of steps.
struct StateFields {
  std::map<std::string_view, at::Tensor*> moments;
  std::int64_t* steps = nullptr;
};

// Empty for an optimizer that LibTorch does not ship.
StateFields fields_of(torch::optim::OptimizerParamState& state);

// One of the moments that `fields_of` names. To take scales, `state` may be replaced by a subclass.
StoredMoment read_moment(torch::optim::OptimizerParamState& state, std::string_view name);
void write_moment(std::unique_ptr<torch::optim::OptimizerParamState>& state, std::string_view name,
                  const StoredMoment& moment);

}  // namespace mezzo
