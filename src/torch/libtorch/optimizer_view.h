#pragma once

// A step of one of LibTorch's optimizers, which is member 0 of `control`.

#include <torch/optim/optimizer.h>

#include "torch/step/step_control.h"

namespace mezzo {

// Judges, updates and finishes: fused for SGD, Adam and AdamW, and else by the optimizer's own
// step on fp32 master parameters.
void take_step(torch::optim::Optimizer& optimizer, StepControl& control,
               const torch::optim::Optimizer::LossClosure& closure);

// The tensors in a parameter's state that have its shape, for the optimizers that LibTorch ships.
std::vector<at::Tensor*> moments_in(torch::optim::OptimizerParamState& state);

}  // namespace mezzo
