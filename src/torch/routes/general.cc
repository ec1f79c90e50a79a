// The routes that serve any op.

#include <ATen/core/functional.h>

#include "torch/routes/recomputation.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

// What a norm returns beside its output are statistics, and stay in fp32.
void round_results(std::span<c10::IValue> results, at::ScalarType type, const OpFacts& facts) {
  for (c10::IValue& result : facts.fp32_inside ? results.first(1) : results) {
    map_tensors(result, [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kFloat ? tensor.to(type) : tensor;
    });
  }
}

struct Recomputed : Function<Recomputed> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs, const Call* call) {
    save_notes(context, SavedCall(*call));
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    const variable_list wide = saved_notes<SavedCall>(context).run(c10::fmap(inputs, widen));
    c10::Stack results(wide.begin(), wide.end());
    round_results(results, data_type(*call), call->facts());
    return c10::fmap(results, [](const c10::IValue& result) { return result.toTensor(); });
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NoAutocast no_autocast;
    variable_list results = differentiate(saved_notes<SavedCall>(context).again(), context,
                                          context->get_saved_variables(), gradients);
    results.emplace_back();
    return results;
  }
};

}  // namespace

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

void run_in_parts(Call& call) { call.run_in_parts(); }

void run_between_casts(Call& call) {
  const at::ScalarType type = data_type(call);
  const bool rounds = !call.has_dtype_argument();
  for (c10::IValue& argument : call.arguments()) map_tensors(argument, widen);
  call.run();
  if (rounds) round_results(call.results(), type, call.facts());
}

void run_recomputed(Call& call) {
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const variable_list inputs = tensors_of(call);
  const bool own_generator = std::ranges::any_of(call.arguments(), &c10::IValue::isGenerator);
  if (std::ranges::none_of(inputs, records_gradient) || own_generator ||
      !std::ranges::all_of(call.op().schema().returns(), is_tensor)) {
    run_between_casts(call);
    return;
  }
  run_with_functions(
      call, [&](auto /*arguments*/) { return Recomputed::apply(at::TensorList(inputs), &call); });
}

}  // namespace mezzo
