// Scales a loss, and tells the controls when a backward pass from it begins and ends.

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <limits>

#include "mezzo/error.h"
#include "torch/masters/edits.h"
#include "torch/step/scaled_gradients.h"
#include "torch/step/step_control.h"

namespace mezzo {
namespace {

// The reducers finish in callbacks of their own, and that of a static graph queues one more.
void queue_after_reducers(std::function<void()> callback, int rounds = 2) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [callback = std::move(callback), rounds] {
        rounds == 0 ? callback() : queue_after_reducers(callback, rounds - 1);
      });
}

}  // namespace

at::Tensor scale_loss(const at::Tensor& loss,
                      std::span<const std::shared_ptr<StepControl>> controls) {
  std::vector<StepControl*> scaling;
  double scale = std::numeric_limits<double>::infinity();
  for (const auto& control : controls) {
    if (!control->scales()) continue;
    scaling.push_back(control.get());
    scale = std::min(scale, control->stats().loss_scale);
  }
  if (scaling.empty()) return loss;
  intercept_edits();
  for (const auto& control : controls) note_scaled_loss(control);
  const NoAutocast no_autocast;
  const bool on_gpu = loss.is_cuda() && is_plain(loss);
  const bool captured = on_gpu && is_capturing(loss.device());
  if (captured && controls.size() > 1) {
    throw TrainingError(
        "a CUDA graph cannot follow the loss scales of optimizers that were initialized apart; "
        "pass them to one call of initialize, or use bf16");
  }
  if (on_gpu && !captured) scaling[0]->prepare_for_graphs();
  at::Tensor scaled = captured ? scaling[0]->scale_in_graph(widen(loss)) : widen(loss).mul(scale);
  if (!scaled.requires_grad()) return scaled;
  // A hook and not the caller's word, so that calling backward on `loss` by mistake is noticed.
  const std::vector<std::weak_ptr<StepControl>> targets(controls.begin(), controls.end());
  scaled.register_hook([targets, scale](const at::Tensor& /*gradient*/) {
    for (const auto& target : targets) {
      const std::shared_ptr<StepControl> control = target.lock();
      if (!control) continue;
      control->begin_backward(scale);
      queue_after_reducers([control] { control->end_backward(); });
    }
  });
  return scaled;
}

}  // namespace mezzo
