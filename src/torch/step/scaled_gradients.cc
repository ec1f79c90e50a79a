#include "torch/step/scaled_gradients.h"

#include <ATen/ops/where.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>
#include <format>

#include "torch/cast/call.h"
#include "torch/cast/region.h"
#include "torch/step/step_control.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

enum class Cure : std::uint8_t {
  unscale,
  unscale_for_weight,  // Only if the second argument is a weight, as in decay by hand.
  one_by_one,          // A `_foreach_` op, whose single op has a cure.
  warn,
};

constexpr auto kCures = std::to_array<std::pair<std::string_view, Cure>>({
    {"aten::clamp", Cure::unscale},
    {"aten::clamp_", Cure::unscale},
    {"aten::clamp_min", Cure::unscale},
    {"aten::clamp_min_", Cure::unscale},
    {"aten::clamp_max", Cure::unscale},
    {"aten::clamp_max_", Cure::unscale},
    {"aten::sign_", Cure::unscale},
    {"aten::add_", Cure::unscale_for_weight},
    {"aten::_foreach_clamp_min_", Cure::one_by_one},
    {"aten::_foreach_clamp_max_", Cure::one_by_one},
    {"aten::linalg_vector_norm", Cure::warn},
    {"aten::norm", Cure::warn},
    {"aten::_foreach_norm", Cure::warn},
    {"aten::pow", Cure::warn},
});

const auto* find_cure(std::string_view op) {
  return std::ranges::find(kCures, op, &decltype(kCures)::value_type::first);
}

// Other threads may be changing the gradients of theirs.
std::vector<std::weak_ptr<StepControl>>& controls_of_this_thread() {
  thread_local std::vector<std::weak_ptr<StepControl>> controls;
  return controls;
}

struct Scaled {
  std::shared_ptr<StepControl> control;
  double scale = 1;
};

Scaled find_scaled(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return {};
  for (const std::weak_ptr<StepControl>& each : controls_of_this_thread()) {
    const std::shared_ptr<StepControl> control = each.lock();
    const double scale = control ? control->scale_in(tensor.storage()) : 1;
    if (scale != 1) return {.control = control, .scale = scale};
  }
  return {};
}

at::Tensor first_tensor(const c10::IValue& argument) {
  at::Tensor first;
  for_each_tensor(argument,
                  [&](const at::Tensor& each) { first = first.defined() ? first : each; });
  return first;
}

bool is_weight(const at::Tensor& tensor) {
  return tensor.defined() && (has_master(tensor) || (tensor.requires_grad() && tensor.is_leaf()));
}

}  // namespace

void note_scaled_loss(const std::shared_ptr<StepControl>& control) {
  std::erase_if(controls_of_this_thread(),
                [&](const auto& each) { return each.expired() || each.lock() == control; });
  controls_of_this_thread().push_back(control);
}

bool may_meet_scaled_gradients() {
  if (controls_of_this_thread().empty() || WithoutMasters::active()) return false;
  const Region* region = current_region();
  return (region == nullptr || region->model == 0) && !torch::autograd::get_current_node();
}

std::vector<double> scales_in(std::span<const at::Tensor> tensors) {
  std::vector<double> scales;
  scales.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) scales.push_back(find_scaled(tensor).scale);
  return scales;
}

bool minds_scale(std::string_view op) { return find_cure(op) != kCures.end(); }

at::Tensor scaled_again(const at::Tensor& edited, const at::Tensor& scaled, double scale) {
  const at::Tensor result = widen(edited).mul(scale).to(scaled.scalar_type());
  return scaled.layout() == at::kStrided ? at::where(scaled.isfinite(), result, scaled) : result;
}

bool run_on_true_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  const Cure cure =
      schema.arguments().back().is_out() ? Cure::warn : find_cure(schema.name())->second;
  if (cure == Cure::unscale_for_weight && !is_weight(first_tensor(arguments[1]))) return false;
  const at::Tensor scaled = first_tensor(arguments[0]);
  const auto [control, scale] = find_scaled(scaled);
  if (!control) return false;
  if (cure == Cure::warn) {
    if (!control->first_to_be_warned()) return false;
    warn(std::format(
        "{} reads a gradient that carries the loss scale, and so is {} times too large. Take the "
        "gradients from mezzo.master_params(optimizer), or clip with max_grad_norm",
        schema.name(), scale));
    return false;
  }
  if (cure == Cure::one_by_one) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return true;
  }
  const WithoutMasters without_masters;
  arguments[0] = widen(scaled).div(scale);
  op.redispatchBoxed(keys, &stack);
  const at::Tensor result = scaled_again(stack.back().toTensor(), scaled, scale);
  stack.back() = schema.is_mutable() ? scaled.copy_(result) : result;
  return true;
}

}  // namespace mezzo
