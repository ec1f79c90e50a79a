// Norms of 16-bit data with fp32 weights, on torch's fp32 kernels. A GPU's kernels take only one
// type, and the CPU's backward kernel for a layer norm sums in 16 bits: a bias over 8,192 rows
// would get a gradient of 512 in bf16.

#include <ATen/core/functional.h>
#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "torch/cast/region.h"
#include "torch/routes/recomputation.h"

namespace mezzo {
namespace {

// What a backward kernel is given. Its tensors are in fp32, and those left out are undefined.
struct Operands {
  at::Tensor gradient;
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  at::TensorList statistics;
  const c10::Stack* arguments;  // Of the forward op.
  std::array<bool, 3> wanted;
};

// The gradients of the input, the weight and the bias.
using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using Backward = Gradients (*)(const Operands&);

// (input, shape, weight, bias, eps)
Gradients layer_norm_backward(const Operands& o) {
  return at::native_layer_norm_backward(o.gradient, o.input, o.arguments->at(1).toIntVector(),
                                        o.statistics[0], o.statistics[1], o.weight, o.bias,
                                        o.wanted);
}

// (input, weight, bias, N, C, HxW, group, eps)
Gradients group_norm_backward(const Operands& o) {
  const c10::Stack& a = *o.arguments;
  return at::native_group_norm_backward(o.gradient.contiguous(), o.input.contiguous(),
                                        o.statistics[0], o.statistics[1], o.weight, a[3].toInt(),
                                        a[4].toInt(), a[5].toInt(), a[6].toInt(), o.wanted);
}

// (input, shape, weight, eps)
Gradients rms_norm_backward(const Operands& o) {
  const auto [input, weight] =
      at::_fused_rms_norm_backward(o.gradient, o.input, o.arguments->at(1).toIntVector(),
                                   o.statistics[0], o.weight, {o.wanted[0], o.wanted[1]});
  return {input, weight, {}};
}

struct Notes {
  SavedCall saved_call;
  Backward backward;
  bool has_weight;
  bool has_bias;
};

// `inputs` are the input, and those of the weight and the bias that there are.
struct WidenedNorm : Function<WidenedNorm> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs, const Call* call,
                               Backward backward) {
    save_notes(context, Notes{.saved_call = SavedCall(*call),
                              .backward = backward,
                              .has_weight = optional_tensor(call->argument("weight")).has_value(),
                              .has_bias = optional_tensor(call->argument("bias")).has_value()});
    variable_list results = saved_notes<Notes>(context).saved_call.run(c10::fmap(inputs, widen));
    results[0] = results[0].to(inputs[0].scalar_type());
    const variable_list statistics(results.begin() + 1, results.end());
    variable_list saved = inputs.vec();
    saved.insert(saved.end(), statistics.begin(), statistics.end());
    context->save_for_backward(saved);
    context->mark_non_differentiable(statistics);
    context->set_materialize_grads(false);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const size_t count = saved.size() - (gradients.size() - 1);
    variable_list results(count);
    if (gradients[0].defined()) {
      results = needs_formula({gradients[0]})
                    ? differentiate(saved_notes<Notes>(context).saved_call.again(), context,
                                    at::TensorList(saved).slice(0, count).vec(), gradients)
                    : by_kernel(context, gradients[0], saved, count);
    }
    results.resize(count + 2);
    return results;
  }

  static variable_list by_kernel(AutogradContext* context, const at::Tensor& gradient,
                                 at::TensorList saved, size_t count) {
    const auto& [saved_call, backward, has_weight, has_bias] = saved_notes<Notes>(context);
    const variable_list statistics = c10::fmap(saved.slice(count), widen);
    const auto [input, weight, bias] = backward(
        {.gradient = widen(gradient),
         .input = widen(saved[0]),
         .weight = has_weight ? widen(saved[1]) : at::Tensor(),
         .bias = has_bias ? widen(saved[count - 1]) : at::Tensor(),
         .statistics = statistics,
         .arguments = &saved_call.arguments(),
         .wanted = {context->needs_input_grad(0), has_weight && context->needs_input_grad(1),
                    has_bias && context->needs_input_grad(count - 1)}});
    variable_list results = {input};
    if (has_weight) results.push_back(weight);
    if (has_bias) results.push_back(bias);
    return results;
  }
};

// A GPU's own 16-bit kernels for layer and RMS norms keep their sums and statistics in fp32.
bool fits_own_kernel(const variable_list& inputs) {
  return inputs[0].is_cuda() && std::ranges::all_of(inputs, [&](const at::Tensor& tensor) {
           return tensor.scalar_type() == inputs[0].scalar_type();
         });
}

void run_widened(Call& call, Backward backward) {
  const variable_list inputs = tensors_of(call);
  if (std::ranges::none_of(inputs, records_gradient)) {
    run_between_casts(call);
  } else {
    run_with_functions(call, [&](auto /*arguments*/) {
      return WidenedNorm::apply(at::TensorList(inputs), &call, backward);
    });
  }
}

void run_norm(Call& call, Backward backward) {
  fits_own_kernel(tensors_of(call)) ? call.run() : run_widened(call, backward);
}

}  // namespace

void run_layer_norm(Call& call) { run_norm(call, layer_norm_backward); }

// Its own kernel would round the mean to 16 bits.
void run_group_norm(Call& call) { run_widened(call, group_norm_backward); }

void run_fused_rms_norm(Call& call) { run_norm(call, rms_norm_backward); }

// (input, shape, weight, eps). With a mix of types, `rms_norm` would pass its fused kernel by.
void run_rms_norm_on_gpu(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  if (fits_own_kernel(tensors_of(call))) {
    call.run();
  } else if (!allows_functions(call) ||
             a[0].toTensor().suggest_memory_format() != at::MemoryFormat::Contiguous) {
    run_between_casts(call);  // The fused kernel would lose the layout.
  } else {
    const InsideOp inside;
    call.finish(std::get<0>(at::_fused_rms_norm(a[0].toTensor(), a[1].toIntVector(),
                                                optional_tensor(a[2]), a[3].toOptional<double>())));
  }
}

}  // namespace mezzo
