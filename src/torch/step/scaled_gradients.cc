#include "torch/step/scaled_gradients.h"

#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <format>

#include "torch/cast/call.h"
#include "torch/cast/memory_notes.h"
#include "torch/cast/numbers.h"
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
  warn_in_backward,  // Elsewhere its result is mostly only logged, or is meant to lack a scale.
};

constexpr auto kCures = std::to_array<std::pair<std::string_view, Cure>>({
    {"aten::clamp", Cure::unscale},
    {"aten::clamp_", Cure::unscale},
    {"aten::clamp_min", Cure::unscale},
    {"aten::clamp_min_", Cure::unscale},
    {"aten::clamp_max", Cure::unscale},
    {"aten::clamp_max_", Cure::unscale},
    {"aten::nan_to_num", Cure::unscale},
    {"aten::nan_to_num_", Cure::unscale},
    {"aten::sign_", Cure::unscale},
    {"aten::add_", Cure::unscale_for_weight},
    {"aten::_foreach_clamp_min_", Cure::one_by_one},
    {"aten::_foreach_clamp_max_", Cure::one_by_one},
    {"aten::linalg_vector_norm", Cure::warn},
    {"aten::norm", Cure::warn},
    {"aten::_foreach_norm", Cure::warn},
    {"aten::pow", Cure::warn},
    {"aten::sign", Cure::warn_in_backward},
    {"aten::tanh", Cure::warn_in_backward},
    {"aten::minimum", Cure::warn_in_backward},
    {"aten::maximum", Cure::warn_in_backward},
    {"aten::gt", Cure::warn_in_backward},
    {"aten::ge", Cure::warn_in_backward},
    {"aten::lt", Cure::warn_in_backward},
    {"aten::le", Cure::warn_in_backward},
    {"aten::max", Cure::warn_in_backward},
    {"aten::amax", Cure::warn_in_backward},
    {"aten::std", Cure::warn_in_backward},
    {"aten::var", Cure::warn_in_backward},
});

// Their result has the scale that all their floating operands have.
constexpr auto kKeepers = std::to_array<std::string_view>(
    {"aten::copy_", "aten::abs", "aten::neg", "aten::add", "aten::sub", "aten::sum", "aten::mean",
     "aten::cat", "aten::where", "aten::masked_fill", "aten::index", "aten::index_select",
     "aten::gather"});

const auto* find_cure(std::string_view op) {
  return std::ranges::find(kCures, op, &decltype(kCures)::value_type::first);
}

// Other threads may be changing the gradients of theirs.
std::vector<std::weak_ptr<StepControl>>& controls_of_this_thread() {
  thread_local std::vector<std::weak_ptr<StepControl>> controls;
  return controls;
}

// The node whose `backward` is the user's code, while this thread runs it.
const void*& users_node() {
  thread_local const void* node = nullptr;
  return node;
}

bool in_users_backward() {
  return users_node() != nullptr && users_node() == torch::autograd::get_current_node().get();
}

// Of what has been computed from scaled gradients.
using Derived = MemoryNotes<Scaled>;

Scaled find_scaled(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return {};
  for (const std::weak_ptr<StepControl>& each : controls_of_this_thread()) {
    const std::shared_ptr<StepControl> control = each.lock();
    const double scale = control ? control->scale_in(tensor.storage()) : 1;
    if (scale != 1) return {.control = control, .scale = scale};
  }
  return Derived::instance().find(tensor.storage());
}

bool takes_note(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && is_plain(tensor) && tensor.has_storage();
}

void note_derived(const at::Tensor& tensor, Scaled scaled) {
  if (!takes_note(tensor)) return;
  scaled.is_sure = scaled.is_sure && tensor.nbytes() == tensor.storage().nbytes();
  Derived::instance().set(tensor.storage(), std::move(scaled));
}

at::Tensor first_tensor(const c10::IValue& argument) {
  at::Tensor first;
  for_each_tensor(argument,
                  [&](const at::Tensor& each) { first = first.defined() ? first : each; });
  return first;
}

// The `.data` of an fp32 weight is known only by its memory.
bool is_weight(const at::Tensor& tensor) {
  if (!tensor.defined()) return false;
  if (has_master(tensor) || (tensor.requires_grad() && tensor.is_leaf())) return true;
  return tensor.has_storage() && tensor.scalar_type() == at::kFloat &&
         tensor.storage().use_count() > 1 &&
         std::ranges::any_of(controls_of_this_thread(), [&](const auto& each) {
           const std::shared_ptr<StepControl> control = each.lock();
           return control && control->has_weight_in(tensor.storage());
         });
}

// As in `gradient > 0` or `gradient.clamp(min=0)`, which hold at any scale.
bool is_bounded_by_zero(std::string_view op, std::span<c10::IValue> arguments) {
  const auto is_zero = [](const c10::IValue& each) { return finite_number(each) == 0.0; };
  const auto is_no_bound = [&](const c10::IValue& each) { return each.isNone() || is_zero(each); };
  const bool has_bounds = op.starts_with("aten::clamp") || op == "aten::gt" || op == "aten::ge" ||
                          op == "aten::lt" || op == "aten::le";
  return has_bounds && std::ranges::all_of(arguments.subspan(1), is_no_bound);
}

std::optional<Cure> cure_for(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  const auto* const row = find_cure(schema.name());
  if (row == kCures.end()) return std::nullopt;
  if (in_users_backward() && is_bounded_by_zero(schema.name(), arguments)) return std::nullopt;
  if (row->second == Cure::warn_in_backward) {
    return in_users_backward() ? std::optional(Cure::warn) : std::nullopt;
  }
  // The derivative of a recorded op has saved its bounds, and would compare scaled values with
  // them.
  const bool is_recorded = in_users_backward() && row->second == Cure::unscale &&
                           first_tensor(arguments[0]).requires_grad();
  return schema.arguments().back().is_out() || is_recorded ? Cure::warn : row->second;
}

// Whether the op takes `scale` out of its first operand by hand, as in `gradient / scale`.
bool undoes(std::string_view op, std::span<c10::IValue> arguments, double scale) {
  if ((op != "aten::div" && op != "aten::mul") || !arguments[1].isTensor()) return false;
  const at::Tensor& number = arguments[1].toTensor();
  if (number.dim() != 0 || !is_on_host(number) || number.is_complex()) return false;
  return number.item<double>() == (op == "aten::div" ? scale : 1 / scale);
}

// What the result of an op without a cure carries. Nothing if the op may be an edit.
Scaled scale_of_result(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  std::vector<at::Tensor> operands;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& each) { operands.push_back(each); });
  }
  if (!in_users_backward() && std::ranges::any_of(operands, has_master)) return {};
  Scaled result;
  bool agree = std::ranges::count(kKeepers, schema.name()) > 0;
  for (const at::Tensor& operand : std::span(operands).subspan(schema.is_mutable() ? 1 : 0)) {
    const Scaled found = may_have_master(operand) ? find_scaled(operand) : Scaled{};
    if (found.scale == 1) {
      agree = agree && (operand.dim() == 0 || !operand.is_floating_point());
      continue;
    }
    agree = agree && found.is_sure && (result.scale == 1 || result.scale == found.scale);
    result = found;
  }
  result.is_sure = agree;
  return result.scale != 1 && undoes(schema.name(), arguments, result.scale) ? Scaled{} : result;
}

// Returns whether it has run the op. The reducers' callbacks copy gradients, and clip none.
bool run_passing_scale(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack,
                       c10::function_ref<bool()> try_as_edit) {
  const c10::FunctionSchema& schema = op.schema();
  const bool is_callback =
      torch::autograd::get_current_graph_task_id() >= 0 && !torch::autograd::get_current_node();
  if ((schema.is_mutable() && schema.name() != "aten::copy_") || is_callback) return false;
  const Scaled scaled = scale_of_result(schema, std::span(stack).last(schema.arguments().size()));
  if (scaled.scale == 1) return false;
  if (!try_as_edit()) {
    const WithoutMasters without_masters;
    op.redispatchBoxed(keys, &stack);
  }
  for (const c10::IValue& result : std::span(stack).last(schema.returns().size())) {
    for_each_tensor(result, [&](const at::Tensor& each) { note_derived(each, scaled); });
  }
  return true;
}

void warn_of_scale(std::string_view op, const Scaled& scaled) {
  const std::shared_ptr<StepControl> control = scaled.control.lock();
  if (!control || !control->first_to_be_warned()) return;
  warn(std::format(
      "{} reads {} that carries the loss scale, and so {} {} times too large. {}", op,
      scaled.is_sure ? "a gradient" : "what was computed from a gradient",
      scaled.is_sure ? "is" : "may be", scaled.scale,
      in_users_backward()
          ? "Do that in a hook from register_hook, which gets the true gradient, or use bf16"
          : "Take the gradients from mezzo.master_params(optimizer), clip with max_grad_norm, or "
            "divide by mezzo.stats(optimizer).loss_scale"));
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
  if (region != nullptr && region->model != 0) return false;
  const auto node = torch::autograd::get_current_node();
  return !node || node.get() == users_node() || node->tensor_post_acc_grad_hooks() != nullptr;
}

void run_users_backward(std::vector<at::Tensor> gradients,
                        const std::function<std::vector<at::Tensor>()>& backward) {
  Scaled scaled = scale_of_running_pass();
  const void* outer = std::exchange(users_node(), torch::autograd::get_current_node().get());
  scaled.is_sure = outer == nullptr;  // A pass that user's code starts need not have the scale.
  // Autograd goes on with these tensors, and nobody follows what it does to them.
  const auto forget = c10::make_scope_exit([&] {
    users_node() = outer;
    for (const at::Tensor& each : gradients) forget_scale_of(each);
  });
  for (const at::Tensor& each : gradients) {
    if (takes_note(each)) Derived::instance().set(each.storage(), scaled);
  }
  std::ranges::move(backward(), std::back_inserter(gradients));
}

void follow_retained_gradient(const at::Tensor& tensor) {
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  tensor.register_hook([weak = Weak(tensor.getIntrusivePtr())](const at::Tensor& /*gradient*/) {
    const Scaled scaled = scale_of_running_pass();
    if (scaled.scale == 1) return;
    torch::autograd::Engine::get_default_engine().queue_callback([weak, scaled] {
      if (auto alive = weak.lock()) note_derived(at::Tensor(std::move(alive)).grad(), scaled);
    });
  });
}

std::vector<double> scales_in(std::span<const at::Tensor> tensors) {
  std::vector<double> scales;
  scales.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const Scaled found = find_scaled(tensor);
    scales.push_back(found.is_sure ? found.scale : 1);
  }
  return scales;
}

bool minds_scale(std::string_view op) { return find_cure(op) != kCures.end(); }

at::Tensor scaled_again(const at::Tensor& edited, const at::Tensor& scaled, double scale) {
  const at::Tensor result = widen(edited).mul(scale).to(scaled.scalar_type());
  return scaled.layout() == at::kStrided ? at::where(scaled.isfinite(), result, scaled) : result;
}

void doubt_scale_of(const at::Tensor& tensor) {
  if (!may_have_master(tensor) || WithoutMasters::active()) return;
  Scaled scaled = Derived::instance().find(tensor.storage());
  if (scaled.scale != 1 && std::exchange(scaled.is_sure, false)) note_derived(tensor, scaled);
}

void forget_scale_of(const at::Tensor& tensor) {
  if (tensor.has_storage() && Derived::instance().find(tensor.storage()).scale != 1) {
    Derived::instance().set(tensor.storage(), {});
  }
}

bool run_on_true_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack& stack, c10::function_ref<bool()> try_as_edit) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  const std::optional<Cure> found = cure_for(schema, arguments);
  if (!found) return run_passing_scale(op, keys, stack, try_as_edit);
  const Cure cure = *found;
  const at::Tensor gradient = first_tensor(arguments[0]);
  if (cure == Cure::unscale_for_weight && !is_weight(first_tensor(arguments[1]))) return false;
  const Scaled scaled = find_scaled(gradient);
  if (scaled.scale == 1 || (cure == Cure::warn && !scaled.is_sure)) return false;
  if (cure == Cure::warn || !scaled.is_sure) {
    warn_of_scale(schema.name(), scaled);
    return false;
  }
  if (cure == Cure::one_by_one) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return true;
  }
  const WithoutMasters without_masters;
  arguments[0] = widen(gradient).div(scaled.scale);
  op.redispatchBoxed(keys, &stack);
  const at::Tensor result = scaled_again(stack.back().toTensor(), gradient, scaled.scale);
  if (!schema.is_mutable()) note_derived(result, scaled);
  stack.back() = schema.is_mutable() ? gradient.copy_(result) : result;
  return true;
}

}  // namespace mezzo
