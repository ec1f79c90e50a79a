#pragma once

// Gradients from running an op again in backward.

#include <ATen/core/Generator.h>

#include <functional>

#include "torch/routes/functions.h"

namespace mezzo {

using Formula = std::function<variable_list(const variable_list&)>;

// Differentiates `formula` in fp32, to any order. `inputs` are the function's tensor arguments in
// their order, with undefined ones for those that were left out. Returns one gradient for each.
variable_list differentiate(const Formula& formula, AutogradContext* context, variable_list inputs,
                            const variable_list& gradients);

// The defined tensors among the arguments.
variable_list tensors_of(const Call& call);

// A call without its tensors, which autograd keeps, so that saved-tensor hooks see them.
class SavedCall {
 public:
  explicit SavedCall(const Call& call);

  [[nodiscard]] variable_list run(const variable_list& tensors) const;

  // With undefined tensors in the places of the call's.
  [[nodiscard]] const c10::Stack& arguments() const { return arguments_; }

  // With the random numbers of the first run, and no trace left in the generator.
  [[nodiscard]] Formula again();

 private:
  at::Tensor exchange_random_state(const at::Tensor& state);

  c10::OperatorHandle op_;
  c10::Stack arguments_;
  std::vector<bool> was_defined_;
  at::Generator generator_;
  at::Tensor random_state_;
};

}  // namespace mezzo
