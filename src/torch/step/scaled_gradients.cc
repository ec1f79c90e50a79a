#include "torch/step/scaled_gradients.h"

#include <ATen/ops/where.h>

#include <algorithm>
#include <array>
#include <format>
#include <span>
#include <vector>

#include "torch/cast/call.h"
#include "torch/cast/region.h"
#include "torch/masters/edits.h"
#include "torch/step/step_control.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

constexpr auto kClamps =
    std::to_array<std::string_view>({"aten::clamp", "aten::clamp_", "aten::clamp_min",
                                     "aten::clamp_min_", "aten::clamp_max", "aten::clamp_max_"});
constexpr auto kNorms = std::to_array<std::string_view>(
    {"aten::linalg_vector_norm", "aten::norm", "aten::_foreach_norm"});

// Other threads may be changing the gradients of theirs.
std::vector<std::weak_ptr<StepControl>>& controls_of_this_thread() {
  thread_local std::vector<std::weak_ptr<StepControl>> controls;
  return controls;
}

struct Scaled {
  std::shared_ptr<StepControl> control;
  double scale = 1;
};

Scaled find_scaled(const c10::IValue& argument) {
  at::Tensor first;
  for_each_tensor(argument,
                  [&](const at::Tensor& each) { first = first.defined() ? first : each; });
  if (!first.has_storage()) return {};
  for (const std::weak_ptr<StepControl>& each : controls_of_this_thread()) {
    const std::shared_ptr<StepControl> control = each.lock();
    const double scale = control ? control->scale_in(first.storage()) : 1;
    if (scale != 1) return {.control = control, .scale = scale};
  }
  return {};
}

}  // namespace

void note_scaled_loss(const std::shared_ptr<StepControl>& control) {
  intercept_edits();
  std::erase_if(controls_of_this_thread(),
                [&](const auto& each) { return each.expired() || each.lock() == control; });
  controls_of_this_thread().push_back(control);
}

bool minds_scale(std::string_view op) {
  return std::ranges::count(kClamps, op) + std::ranges::count(kNorms, op) > 0;
}

at::Tensor scaled_again(const at::Tensor& edited, const at::Tensor& scaled, double scale) {
  const at::Tensor result = widen(edited).mul(scale).to(scaled.scalar_type());
  return scaled.layout() == at::kStrided ? at::where(scaled.isfinite(), result, scaled) : result;
}

bool run_on_true_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack& stack) {
  if (controls_of_this_thread().empty() || WithoutMasters::active()) return false;
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& argument = std::span(stack).last(schema.arguments().size())[0];
  const Region* region = current_region();
  const auto [control, scale] = region && region->model != 0 ? Scaled() : find_scaled(argument);
  if (!control || schema.arguments().back().is_out()) return false;
  if (std::ranges::count(kNorms, schema.name()) > 0) {
    if (!control->first_to_take_norm()) return false;
    warn(std::format(
        "this is the norm of a gradient that carries the loss scale, so it is {} times too large. "
        "Take the gradients from mezzo.master_params(optimizer), or clip with max_grad_norm",
        scale));
    return false;
  }
  const WithoutMasters without_masters;
  const at::Tensor scaled = argument.toTensor();
  argument = widen(scaled).div(scale);
  op.redispatchBoxed(keys, &stack);
  const at::Tensor result = scaled_again(stack.back().toTensor(), scaled, scale);
  stack.back() = schema.is_mutable() ? scaled.copy_(result) : result;
  return true;
}

}  // namespace mezzo
