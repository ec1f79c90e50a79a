// The routes that serve any op.

#include <ATen/Context.h>
#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <mutex>

#include "torch/functions.h"
#include "torch/routes.h"

namespace mezzo {
namespace {

at::ScalarType data_type(const Call& call) {
  at::ScalarType type = at::ScalarType::Undefined;
  for (const c10::IValue& argument : call.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (type == at::ScalarType::Undefined && find_dtype(tensor.scalar_type())) {
        type = tensor.scalar_type();
      }
    });
  }
  return type;
}

// What a norm returns beside its output are statistics, and stay in fp32.
void round_results(std::span<c10::IValue> results, at::ScalarType type, const OpFacts& facts) {
  for (c10::IValue& result : facts.fp32_inside ? results.first(1) : results) {
    map_tensors(result, [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kFloat ? tensor.to(type) : tensor;
    });
  }
}

// A call without its tensors, which autograd keeps, so that saved-tensor hooks see them.
struct Recipe {
  explicit Recipe(const Call& call)
      : op(call.op()), arguments(call.arguments().begin(), call.arguments().end()) {
    for (c10::IValue& argument : arguments) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        was_defined.push_back(tensor.defined());
        return at::Tensor();
      });
    }
    if (!call.facts().random) return;
    generator = at::globalContext().defaultGenerator(call.device());
    const std::scoped_lock lock(generator.mutex());
    random_state = generator.get_state();
  }

  [[nodiscard]] c10::Stack run(const variable_list& tensors) const {
    c10::Stack stack = arguments;
    auto defined = was_defined.begin();
    auto next = tensors.begin();
    for (c10::IValue& argument : stack) {
      map_tensors(argument, [&](const at::Tensor&) { return *defined++ ? *next++ : at::Tensor(); });
    }
    op.callBoxed(stack);
    return stack;
  }

  // With the random numbers of the first run, and no trace left in the generator.
  [[nodiscard]] c10::Stack run_again(const variable_list& tensors) {
    if (!random_state.defined()) return run(tensors);
    const at::Tensor present = exchange_random_state(random_state);
    const auto restore = c10::make_scope_exit([&] { exchange_random_state(present); });
    return run(tensors);
  }

  at::Tensor exchange_random_state(const at::Tensor& state) {
    const std::scoped_lock lock(generator.mutex());
    at::Tensor previous = generator.get_state();
    generator.set_state(state);
    return previous;
  }

  c10::OperatorHandle op;
  c10::Stack arguments;
  std::vector<bool> was_defined;
  at::Generator generator;
  at::Tensor random_state;
};

struct Recomputed : Function<Recomputed> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs, const Call* call) {
    save_notes(context, Recipe(*call));
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    c10::Stack results = saved_notes<Recipe>(context).run(c10::fmap(inputs, widen));
    round_results(results, data_type(*call), call->facts());
    return c10::fmap(results, [](const c10::IValue& result) { return result.toTensor(); });
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const bool create_graph = at::GradMode::is_enabled();
    const at::AutoGradMode record(true);
    variable_list inputs = context->get_saved_variables();
    variable_list wanted;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool needed = context->needs_input_grad(i);
      // A node of its own for each input: one input may be another, or be computed from it.
      inputs[i] = create_graph ? widen(inputs[i]).alias() : widen(inputs[i].detach());
      if (needed && !inputs[i].requires_grad()) inputs[i] = inputs[i].detach().requires_grad_();
      if (needed) wanted.push_back(inputs[i]);
    }
    const c10::Stack results = saved_notes<Recipe>(context).run_again(inputs);
    variable_list outputs;
    variable_list seeds;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!gradients[i].defined() || !results[i].toTensor().requires_grad()) continue;
      outputs.push_back(results[i].toTensor());
      seeds.push_back(widen(gradients[i]));
    }
    variable_list all(inputs.size() + 1);
    if (outputs.empty() || wanted.empty()) return all;
    const variable_list found = torch::autograd::grad(outputs, wanted, seeds, create_graph,
                                                      create_graph, /*allow_unused=*/true);
    // The engine rounds each to the type of its input.
    for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (context->needs_input_grad(i)) all[i] = found[next++];
    }
    return all;
  }
};

}  // namespace

void run_in_parts(Call& call) { call.run_in_parts(); }

void run_between_casts(Call& call) {
  const at::ScalarType type = data_type(call);
  for (c10::IValue& argument : call.arguments()) map_tensors(argument, widen);
  call.run();
  round_results(call.results(), type, call.facts());
}

void run_recomputed(Call& call) {
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  variable_list inputs;
  bool own_generator = false;
  for (const c10::IValue& argument : call.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
    own_generator |= argument.isGenerator();
  }
  if (std::ranges::none_of(inputs, records_gradient) || own_generator ||
      !std::ranges::all_of(call.op().schema().returns(), is_tensor)) {
    run_between_casts(call);
    return;
  }
  run_with_functions(
      call, [&](auto /*arguments*/) { return Recomputed::apply(at::TensorList(inputs), &call); });
}

}  // namespace mezzo
