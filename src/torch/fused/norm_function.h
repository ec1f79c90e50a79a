#pragma once

// What the fused norms share. Their tensors are (input, weight, bias), of which the last two may be
// undefined.

#include <ATen/ops/empty.h>

#include "kernels/nn/norm.h"
#include "torch/routes/recomputation.h"

namespace mezzo {

// The dense copies that a kernel reads.
struct NormOperands {
  explicit NormOperands(const variable_list& tensors)
      : input(tensors[0].contiguous()),
        weight(dense_fp32(tensors[1])),
        bias(dense_fp32(tensors[2])) {}

  // Makes room for all three, and returns those of the defined tensors once `write` has run.
  [[nodiscard]] variable_list gradients(at::IntArrayRef weight_shape, const auto& write) const {
    const variable_list all = {at::empty(input.sizes(), input.options()),
                               at::empty(weight_shape, at::kFloat),
                               at::empty(weight_shape, at::kFloat)};
    write(kernels::NormGradients{.input = all[0].mutable_data_ptr(),
                                 .weight = all[1].mutable_data_ptr<float>(),
                                 .bias = all[2].mutable_data_ptr<float>()});
    return {all[0], weight.defined() ? all[1] : weight, bias.defined() ? all[2] : bias};
  }

  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
};

// `Settings` has the methods `normalize` and `differentiate`, which run kernels, and `by_formula`.
template <class Settings>
struct Norm : Function<Norm<Settings>> {
  static at::Tensor run(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                        const std::optional<at::Tensor>& bias, const Settings& settings) {
    if (autograd_records()) return Norm::apply(input, weight, bias, &settings);
    return settings.normalize(
        NormOperands({input, weight.value_or(at::Tensor()), bias.value_or(at::Tensor())}));
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const Settings* settings) {
    const variable_list tensors = {input, weight.value_or(at::Tensor()),
                                   bias.value_or(at::Tensor())};
    save_typed(context, tensors);
    save_notes(context, *settings);
    return settings->normalize(NormOperands(tensors));
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const Settings& settings = saved_notes<Settings>(context);
    const auto formula = [&](const variable_list& in) {
      return variable_list{settings.by_formula(in)};
    };
    variable_list results =
        needs_formula(gradients)
            ? differentiate(formula, context, saved, gradients)
            : settings.differentiate(NormOperands(saved), gradients[0].contiguous());
    results.emplace_back();
    return results;
  }
};

}  // namespace mezzo
