// The CPU's kernels of these ops add into 16-bit totals, so that a bias of a layer norm
// over 8,192 rows gets a gradient of 512 in bf16, and a row that is looked up 1,000 times gets 256.

#include <ATen/ops/_unique2.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "torch/functions.h"
#include "torch/routes.h"

namespace mezzo {
namespace {

struct LayerNorm : Function<LayerNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const std::optional<at::Tensor>& weight,
                               const std::optional<at::Tensor>& bias, const Call* call) {
    const std::vector<int64_t> shape = call->arguments()[1].toIntVector();
    // With an fp32 weight the kernel returns its statistics in fp32.
    const at::Tensor gain = weight ? widen(*weight) : input.new_ones(shape, at::kFloat);
    const at::Tensor shift = bias.value_or(at::Tensor());
    const auto [output, mean, inverse_deviation] =
        at::native_layer_norm(input, shape, gain, widen(shift), call->arguments()[4].toDouble());
    context->save_for_backward({input, weight.value_or(gain), shift, mean, inverse_deviation});
    save_notes(context, weight.has_value());
    context->mark_non_differentiable({mean, inverse_deviation});
    context->set_materialize_grads(false);
    return {output, mean, inverse_deviation};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    if (!gradients[0].defined()) return variable_list(4);
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const bool has_weight = saved_notes<bool>(context);
    const auto [input, weight, bias] = at::native_layer_norm_backward(
        widen(gradients[0]), widen(saved[0]), saved[1].sizes(), saved[3], saved[4], widen(saved[1]),
        widen(saved[2]),
        {context->needs_input_grad(0), has_weight && context->needs_input_grad(1),
         saved[2].defined() && context->needs_input_grad(has_weight ? 2 : 1)});
    return {input, weight, bias, {}};
  }
};

struct Embedding : Function<Embedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& indices, int64_t padding, bool by_frequency) {
    context->save_for_backward({indices});
    save_notes(context, std::tuple(weight.size(0), padding, by_frequency));
    return at::embedding(weight, indices);
  }

  // Sums in an fp32 table of just the rows that were used.
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const auto [size, padding, by_frequency] =
        saved_notes<std::tuple<int64_t, int64_t, bool>>(context);
    const at::Tensor& gradient = gradients[0];
    const auto [rows, positions, counts] =
        at::_unique2(context->get_saved_variables()[0].to(at::kLong), /*sorted=*/true,
                     /*return_inverse=*/true);
    at::Tensor sums =
        at::embedding_dense_backward(widen(gradient), positions, rows.size(0), -1, by_frequency);
    if (padding >= 0) sums = sums.masked_fill(rows.eq(padding).unsqueeze(1), 0);
    return {gradient.new_zeros({size, gradient.size(-1)})
                .index_copy_(0, rows, sums.to(gradient.scalar_type())),
            {},
            {},
            {}};
  }
};

bool is_weight(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
}

// A mask picks each element at most once.
bool may_repeat(const c10::IValue& indices) {
  bool repeats = false;
  for_each_tensor(indices,
                  [&](const at::Tensor& index) { repeats |= index.scalar_type() != at::kBool; });
  return repeats;
}

}  // namespace

// (input, shape, weight, bias, eps)
void run_layer_norm(Call& call) {
  run_with_functions(call, [&](std::span<c10::IValue> a) {
    return LayerNorm::apply(a[0].toTensor(), optional_tensor(a[2]), optional_tensor(a[3]), &call);
  });
}

// (weight, indices, padding_idx, scale_grad_by_freq, sparse)
void run_embedding(Call& call) {
  const at::Tensor& weight = call.arguments()[0].toTensor();
  if (!records_gradient(weight) || call.arguments()[4].toBool() || weight.dim() != 2) {
    call.run();
    return;
  }
  run_with_functions(call, [&](std::span<c10::IValue> a) {
    return Embedding::apply(weight, a[1].toTensor(), a[2].toInt(), a[3].toBool());
  });
}

// Picking from an activation, such as from logits, is not worth an fp32 copy of it.
void run_lookup(Call& call) {
  const at::Tensor& source = call.arguments()[0].toTensor();
  records_gradient(source) && is_weight(source) ? run_between_casts(call) : call.run();
}

void run_index(Call& call) {
  records_gradient(call.arguments()[0].toTensor()) && may_repeat(call.arguments()[1])
      ? run_between_casts(call)
      : call.run();
}

void run_accumulation(Call& call) {
  const c10::FunctionSchema& schema = call.op().schema();
  const std::optional<int> flag = schema.argumentIndexWithName("accumulate");
  if (flag && !call.arguments()[*flag].toBool()) {
    call.run();
    return;
  }
  const at::Tensor total = call.arguments()[0].toTensor();
  run_between_casts(call);
  if (!schema.is_mutable()) return;
  total.copy_(call.results()[0].toTensor());
  call.results()[0] = total;
}

}  // namespace mezzo
