// gelu and silu on mezzo's kernel.

#include "kernels/nn/activation.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "torch/fused/fused.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/recomputation.h"

namespace mezzo {
namespace {

using kernels::Activation;

// Its slope times a `gradient`, or without one its value.
at::Tensor activation_op(const at::Tensor& input, int64_t kind,
                         const std::optional<at::Tensor>& gradient) {
  at::Tensor result = at::empty_like(input);
  if (result.is_meta()) return result;
  const at::Tensor dense = laid_out_like(input, result, input.scalar_type());
  const at::Tensor slopes =
      gradient ? laid_out_like(*gradient, result, input.scalar_type()) : at::Tensor();
  kernels::activate(static_cast<Activation>(kind), const_span(dense),
                    gradient ? slopes.const_data_ptr() : nullptr, result.mutable_data_ptr(),
                    torch_threads());
  return result;
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  define_graph_op(library, "activation(Tensor input, int kind, Tensor? gradient) -> Tensor",
                  torch::CppFunction(activation_op));
}

at::Tensor activate(const at::Tensor& input, Activation activation,
                    const std::optional<at::Tensor>& gradient = {}) {
  return call_graph_op<activation_op>("mezzo::activation", input, static_cast<int64_t>(activation),
                                      gradient);
}

at::Tensor activate_by_formula(const at::Tensor& input, Activation activation) {
  if (activation == Activation::silu) return at::silu(input);
  return at::gelu(input, activation == Activation::gelu ? "none" : "tanh");
}

struct Activate : Function<Activate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            Activation activation) {
    save_typed(context, {input});
    save_notes(context, activation);
    return activate(input, activation);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const Activation activation = saved_notes<Activation>(context);
    if (!graph_op_needs_formula(gradients))
      return {activate(saved[0], activation, gradients[0]), {}};
    const auto formula = [&](const variable_list& in) {
      return variable_list{activate_by_formula(in[0], activation)};
    };
    return {differentiate(formula, context, saved, gradients)[0], {}};
  }
};

bool fuse_activation(Call& call, Activation activation) {
  // For fewer, an autograd function costs more than the kernel saves.
  constexpr int64_t kFewest = int64_t{1} << 14;
  const at::Tensor& input = call.arguments()[0].toTensor();
  if (!is_16_bit(input.scalar_type()) || !fits_graph_ops(call) ||
      !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_ge(kFewest))) {
    return false;
  }
  finish_with(call, [&](auto /*arguments*/) {
    return records_gradient(input) ? Activate::apply(input, activation)
                                   : activate(input, activation);
  });
  return true;
}

}  // namespace

// (input, approximate)
bool fuse_gelu(Call& call) {
  const std::string& form = call.arguments()[1].toStringRef();
  return (form == "none" || form == "tanh") &&
         fuse_activation(call, form == "none" ? Activation::gelu : Activation::gelu_tanh);
}

// In a graph it is better fused with the product that usually follows.
bool fuse_silu(Call& call) { return fits_kernels(call) && fuse_activation(call, Activation::silu); }

}  // namespace mezzo
