// scaled_dot_product_attention checks its arguments and then calls one of these two ops.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <limits>
#include <tuple>

#include "torch/routes/functions.h"
#include "torch/routes/product.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

std::optional<at::Tensor> widen_mask(const at::Tensor& mask) {
  return mask.defined() ? std::optional(widen(mask)) : std::nullopt;
}

struct FlashAttention : Function<FlashAttention> {
  struct Notes {
    double dropout;
    bool causal;
    std::optional<double> scale;
  };

  static variable_list forward(AutogradContext* context, const at::Tensor& query,
                               const at::Tensor& key, const at::Tensor& value, const Call* call) {
    const std::span<c10::IValue> a = call->arguments();
    const Notes notes = {
        .dropout = a[3].toDouble(), .causal = a[4].toBool(), .scale = a[6].toOptional<double>()};
    const auto [dropout, causal, scale] = notes;
    const at::Tensor mask = optional_tensor(a[5]).value_or(at::Tensor());
    const auto [wide, log_sum] = at::_scaled_dot_product_flash_attention_for_cpu(
        widen(query), widen(key), widen(value), dropout, causal, widen_mask(mask), scale);
    const at::Tensor output = wide.to(query.scalar_type());
    context->save_for_backward({query, key, value, output, log_sum, mask});
    save_notes(context, notes);
    context->mark_non_differentiable({log_sum});
    return {output, log_sum};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const auto [dropout, causal, scale] = saved_notes<Notes>(context);
    const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        widen(gradients[0]), widen(saved[0]), widen(saved[1]), widen(saved[2]), widen(saved[3]),
        saved[4], dropout, causal, widen_mask(saved[5]), scale);
    return {query, key, value, {}};
  }
};

// widened_product with the broadcasting of matmul.
at::Tensor broadcast_product(const at::Tensor& left, const at::Tensor& right, at::ScalarType type,
                             double alpha) {
  const auto batch_of = [](const at::Tensor& t) { return t.sizes().slice(0, t.dim() - 2); };
  const at::DimVector batch = at::infer_size_dimvector(batch_of(left), batch_of(right));
  const auto shape = [&](int64_t rows, int64_t columns) {
    at::DimVector sizes = batch;
    sizes.append({rows, columns});
    return sizes;
  };
  const auto flatten = [&](const at::Tensor& t) {
    return t.expand(shape(t.size(-2), t.size(-1)))
        .reshape({c10::multiply_integers(batch), t.size(-2), t.size(-1)});
  };
  return at::_unsafe_view(widened_product(flatten(left), flatten(right), type, alpha),
                          shape(left.size(-2), right.size(-1)));
}

// From fp32 scores to the result, with 16-bit probabilities, which are all that it saves of them.
// Their gradients stay in fp32, because at a near tie only the differences between those count.
// The probabilities are an output, before and after dropout, for the sake of a second derivative.
struct WeighValues : Function<WeighValues> {
  static variable_list forward(AutogradContext* context, const at::Tensor& scores,
                               const at::Tensor& value, double dropout) {
    const at::ScalarType type = value.scalar_type();
    const at::Tensor rounded = at::_safe_softmax(scores, -1).to(type);
    const at::Tensor factors =
        dropout == 0 ? at::Tensor() : at::dropout(at::ones_like(rounded), dropout, true);
    const at::Tensor weights = factors.defined() ? rounded.mul(factors) : rounded;
    context->save_for_backward({rounded, weights, factors, value});
    context->set_materialize_grads(false);
    // NOLINTNEXTLINE(readability-suspicious-call-argument): "weights" only looks like "right".
    variable_list results = {broadcast_product(weights, value, type, 1), weights};
    if (factors.defined()) results.push_back(rounded);
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const auto [rounded, weights, factors, value] =
        std::tie(saved[0], saved[1], saved[2], saved[3]);
    variable_list results(3);
    if (context->needs_input_grad(1) && gradients[0].defined()) {
      results[1] = broadcast_product(weights.mT(), gradients[0], value.scalar_type(), 1);
    }
    if (!context->needs_input_grad(0)) return results;
    at::Tensor slopes = gradients[0].defined()
                            ? broadcast_product(gradients[0], value.mT(), at::kFloat, 1)
                                  .sum_to_size(rounded.sizes())
                            : at::zeros_like(rounded, at::kFloat);
    if (gradients[1].defined()) slopes = slopes.add(gradients[1]);
    if (factors.defined()) slopes = slopes.mul(factors);
    if (factors.defined() && gradients[2].defined()) slopes = slopes.add(gradients[2]);
    // The formula needs rows that sum to 1, or the gradient of a probability near 1 is lost. A row
    // that sees no key sums to 0.
    const at::Tensor sums = rounded.sum(-1, /*keepdim=*/true, at::kFloat).clamp_min(0.5);
    results[0] = at::_softmax_backward_data(slopes, rounded.div(sums), -1, at::kFloat);
    return results;
  }
};

// Repeats the heads of keys or values that several query heads share.
at::Tensor ungrouped(const at::Tensor& tensor, int64_t heads) {
  return tensor.size(-3) == heads ? tensor : tensor.repeat_interleave(heads / tensor.size(-3), -3);
}

// The rest is rare, or a mistake for PyTorch to report.
bool is_ordinary_attention(std::span<c10::IValue> a) {
  const at::Tensor& query = a[0].toTensor();
  const at::Tensor& key = a[1].toTensor();
  const at::Tensor& value = a[2].toTensor();
  const std::optional<at::Tensor> mask = optional_tensor(a[3]);
  const bool grouped = a[8].toBool();
  const auto fits = [&](const at::Tensor& t) {
    return t.dim() >= (grouped ? 3 : 2) && t.numel() > 0 &&
           t.scalar_type() == query.scalar_type() && (!grouped || query.size(-3) % t.size(-3) == 0);
  };
  return fits(query) && fits(key) && fits(value) && query.size(-1) == key.size(-1) &&
         key.size(-2) == value.size(-2) && !optional_tensor(a[6]) &&
         (!mask || (mask->is_floating_point() && !a[5].toBool()));
}

// (query, key, value, mask, dropout, causal, dropout_mask, scale, grouped)
variable_list compose_attention(std::span<c10::IValue> a) {
  const at::Tensor& query = a[0].toTensor();
  const auto operand = [&](size_t i) {
    return a[8].toBool() ? ungrouped(a[i].toTensor(), query.size(-3)) : a[i].toTensor();
  };
  const double scale =
      a[7].toOptional<double>().value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  at::Tensor scores = broadcast_product(query, operand(1).mT(), at::kFloat, scale);
  if (const auto mask = optional_tensor(a[3])) scores = scores.add(*mask);
  if (a[5].toBool()) {
    const at::Tensor future = at::ones({scores.size(-2), scores.size(-1)}, at::kBool).triu(1);
    scores = scores.masked_fill(future, -std::numeric_limits<float>::infinity());
  }
  const variable_list results = WeighValues::apply(scores, operand(2), a[4].toDouble());
  return {results[0], results[1]};
}

}  // namespace

void run_flash_attention_widened(Call& call) {
  run_with_functions(call, [&](std::span<c10::IValue> a) {
    return FlashAttention::apply(a[0].toTensor(), a[1].toTensor(), a[2].toTensor(), &call);
  });
}

// PyTorch's own version computes in fp32 too, but saves everything in fp32.
void run_math_attention_widened(Call& call) {
  allows_functions(call) && is_ordinary_attention(call.arguments())
      ? run_with_functions(call, compose_attention)
      : run_between_casts(call);
}

}  // namespace mezzo
