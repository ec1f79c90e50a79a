#include "torch/routes/recomputation.h"

#include <ATen/Context.h>
#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <mutex>

namespace mezzo {

variable_list differentiate(const Formula& formula, AutogradContext* context, variable_list inputs,
                            const variable_list& gradients) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  std::vector<size_t> needed;
  for (size_t i = 0, edge = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    // A node of its own for each input: one input may be another, or be computed from it.
    inputs[i] = create_graph ? widen(inputs[i]).alias() : widen(inputs[i].detach());
    if (!context->needs_input_grad(edge++)) continue;
    if (!inputs[i].requires_grad()) inputs[i] = inputs[i].detach().requires_grad_();
    needed.push_back(i);
  }
  const variable_list results = formula(inputs);
  variable_list outputs;
  variable_list seeds;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!gradients[i].defined() || !results[i].requires_grad()) continue;
    outputs.push_back(results[i]);
    seeds.push_back(widen(gradients[i]));
  }
  variable_list all(inputs.size());
  if (outputs.empty() || needed.empty()) return all;
  const variable_list found =
      torch::autograd::grad(outputs, c10::fmap(needed, [&](size_t i) { return inputs[i]; }), seeds,
                            create_graph, create_graph, /*allow_unused=*/true);
  // The engine rounds each to the type of its input.
  for (size_t i = 0; i < needed.size(); ++i) all[needed[i]] = found[i];
  return all;
}

variable_list tensors_of(const Call& call) {
  variable_list tensors;
  for (const c10::IValue& argument : call.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

SavedCall::SavedCall(const Call& call)
    : op_(call.op()), arguments_(call.arguments().begin(), call.arguments().end()) {
  for (c10::IValue& argument : arguments_) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      was_defined_.push_back(tensor.defined());
      return at::Tensor();
    });
  }
  if (!call.facts().random) return;
  generator_ = at::globalContext().defaultGenerator(call.device());
  const std::scoped_lock lock(generator_.mutex());
  random_state_ = generator_.get_state();
}

variable_list SavedCall::run(const variable_list& tensors) const {
  c10::Stack stack = arguments_;
  auto defined = was_defined_.begin();
  auto next = tensors.begin();
  for (c10::IValue& argument : stack) {
    map_tensors(argument, [&](const at::Tensor&) { return *defined++ ? *next++ : at::Tensor(); });
  }
  op_.callBoxed(stack);
  return c10::fmap(stack, [](const c10::IValue& result) { return result.toTensor(); });
}

Formula SavedCall::again() {
  return [this](const variable_list& tensors) {
    if (!random_state_.defined()) return run(tensors);
    const at::Tensor present = exchange_random_state(random_state_);
    const auto restore = c10::make_scope_exit([&] { exchange_random_state(present); });
    return run(tensors);
  };
}

at::Tensor SavedCall::exchange_random_state(const at::Tensor& state) {
  const std::scoped_lock lock(generator_.mutex());
  at::Tensor previous = generator_.get_state();
  generator_.set_state(state);
  return previous;
}

}  // namespace mezzo
