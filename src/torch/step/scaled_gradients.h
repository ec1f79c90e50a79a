#pragma once

// Note [Clipping by hand]
// A loop that was written for fp32 may clip `.grad`, which under a loss scale is far larger than
// the true gradient. So an op that clamps such a tensor, takes its sign or adds a weight to it
// works on the true values, and scales its result again. A norm or a power may have been taken by
// code that knows of the scale, so it gets a warning. mezzo/_optim/clipping.py hands torch's own
// `clip_grad_norm_` the true norm.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace mezzo {

class StepControl;

// Says that this thread has scaled a loss for `control`.
void note_scaled_loss(const std::shared_ptr<StepControl>& control);

// A quick test: this thread has scaled a loss, and is in no pass of a model.
bool may_meet_scaled_gradients();

// For each tensor, the scale of the waiting gradient in its memory, or 1.
std::vector<double> scales_in(std::span<const at::Tensor> tensors);

// Whether the op's result may change by more than a factor if its first argument is scaled.
bool minds_scale(std::string_view op);

// For such an op. Returns whether it has run it. `keys` are those after BackendSelect.
bool run_on_true_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack& stack);

// `edited` times `scale`, in the type of the `scaled` gradient that it was made from. An overflow
// stays, so that the step is still skipped.
at::Tensor scaled_again(const at::Tensor& edited, const at::Tensor& scaled, double scale);

}  // namespace mezzo
