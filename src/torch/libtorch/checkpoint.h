#pragma once

// The checkpoint of one of LibTorch's optimizers, which is member 0 of `control`: the optimizer's
// own, and beside it an archive "mezzo". docs/formats.md lists its entries.

#include <torch/optim/optimizer.h>

#include "torch/step/step_control.h"

namespace mezzo {

void save_checkpoint(torch::serialize::OutputArchive& archive,
                     const torch::optim::Optimizer& optimizer, StepControl& control);

// Throws InputError for a checkpoint that does not fit, and has then changed nothing.
void load_checkpoint(torch::serialize::InputArchive& archive, torch::optim::Optimizer& optimizer,
                     StepControl& control);

}  // namespace mezzo
