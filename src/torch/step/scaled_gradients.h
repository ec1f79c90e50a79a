#pragma once

// Note [Clipping by hand]
// A loop that was written for fp32 may clip `.grad`, which under a loss scale is far larger than
// the true gradient. So an op that clamps such a tensor, takes its sign or adds a weight to it
// works on the true values, and scales its result again. A norm or a power may have been taken by
// code that knows of the scale, so it gets a warning. mezzo/_optim/clipping.py hands torch's own
// `clip_grad_norm_` the true norm.
//
// What is computed from such a gradient gets a note on its memory. A copy, a sum or a selection
// surely has the same scale, and is treated alike. Any other result may be the work of code that
// divides the scale out, so clamping it gets a warning.
//
// A backward pass is left alone, except where the user's code may run: in the `backward` of an
// autograd function, and after a weight's gradient has been accumulated.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <functional>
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

// For such an op, or for any op that reads a tensor which `is_watched`, as a scaled gradient is.
// Returns whether it has run it. `keys` are those after BackendSelect. `try_as_edit` runs it on
// the masters if it is an edit, and returns whether it has.
bool run_on_true_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack& stack, c10::function_ref<bool()> try_as_edit);

// For a tensor that an op is about to write to.
void doubt_scale_of(const at::Tensor& tensor);

// For a `.grad` whose scale is about to change, and of which its `Parameter` knows best.
void forget_scale_of(const at::Tensor& tensor);

struct Scaled {
  std::weak_ptr<StepControl> control;  // Which gives one warning at most.
  double scale = 1;
  bool is_sure = true;
};

// Says that the gradients of each backward pass from `root` carry that scale.
void mark_scaled(const at::Tensor& root, const Scaled& scaled);

// For a hook: that scale for the pass that calls it, or for the pass around that one. Otherwise 1.
Scaled scale_of_running_pass();

// Runs a user's `backward` in a scaled pass. It gets `gradients`, and returns those that it makes.
void run_users_backward(std::vector<at::Tensor> gradients,
                        const std::function<std::vector<at::Tensor>()>& backward);

// Notes the scale of what each pass leaves in the `.grad` of a tensor that retains its gradient.
void follow_retained_gradient(const at::Tensor& tensor);

// `edited` times `scale`, in the type of the `scaled` gradient that it was made from. An overflow
// stays, so that the step is still skipped.
at::Tensor scaled_again(const at::Tensor& edited, const at::Tensor& scaled, double scale);

}  // namespace mezzo
