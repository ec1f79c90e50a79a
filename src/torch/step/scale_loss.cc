// Scales a loss, and tells the controls when a backward pass from it begins and ends.

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>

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

// A backward pass from a marked root. Its last callback owns this, so it also ends if it throws.
struct Pass {
  int id = 0;
  std::optional<std::thread::id> thread;  // Of its nested passes. On a GPU those may have any.
  Scaled scaled;
};

struct Passes {
  std::mutex mutex;
  std::vector<std::weak_ptr<Pass>> running;
};

Passes& passes() {
  static Passes& all = *new Passes;  // Autograd's threads may outlive the statics.
  return all;
}

void begin_pass(const Scaled& scaled, bool on_cpu) {
  // A GPU's pass runs on a thread of its own.
  if (const auto control = scaled.control.lock()) note_scaled_loss(control);
  auto pass = std::make_shared<Pass>(
      Pass{.id = torch::autograd::get_current_graph_task_id(),
           .thread = on_cpu ? std::optional(std::this_thread::get_id()) : std::nullopt,
           .scaled = scaled});
  {
    const std::scoped_lock lock(passes().mutex);
    std::erase_if(passes().running, [](const auto& each) { return each.expired(); });
    passes().running.push_back(pass);
  }
  // The engine runs a copy of the callback, and may keep the original for a while.
  torch::autograd::Engine::get_default_engine().queue_callback(
      [owner = std::make_shared<std::shared_ptr<Pass>>(std::move(pass))] { *owner = nullptr; });
}

}  // namespace

void mark_scaled(const at::Tensor& root, const Scaled& scaled) {
  if (!root.requires_grad()) return;
  root.register_hook([scaled, on_cpu = root.is_cpu()](const at::Tensor& /*gradient*/) {
    begin_pass(scaled, on_cpu);
  });
}

// A reentrant checkpoint runs a pass of its own, on the gradients of the pass around it.
Scaled scale_of_running_pass() {
  const int id = torch::autograd::get_current_graph_task_id();
  const std::thread::id thread = std::this_thread::get_id();
  Scaled around;
  const std::scoped_lock lock(passes().mutex);
  for (const std::weak_ptr<Pass>& each : passes().running) {
    const std::shared_ptr<Pass> pass = each.lock();
    if (pass && pass->id == id) return pass->scaled;
    if (pass && pass->id < id && pass->thread.value_or(thread) == thread) around = pass->scaled;
  }
  return around;
}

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
  mark_scaled(scaled, {.control = controls[0], .scale = scale});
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
