// scaled_dot_product_attention on mezzo's kernel, which saves only its inputs.

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>

#include <cmath>
#include <limits>

#include "kernels/nn/attention.h"
#include "torch/fused/dropout.h"
#include "torch/fused/fused.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/recomputation.h"
#include "torch/routes/widening.h"

namespace mezzo {
namespace {

struct AttentionSettings {
  Draw draw;
  bool causal;
  double scale;
  bool flash = false;  // Whether PyTorch would use its flash kernel.
};

template <class Pointer>
kernels::StridedHeads<Pointer> heads_at(Pointer data, const at::Tensor& tensor) {
  const auto stride = [&](int64_t dimension) {
    return static_cast<size_t>(tensor.stride(dimension));
  };
  return {.data = data,
          .dtype = find_dtype(tensor.scalar_type()).value_or(Dtype::fp32),
          .batch_stride = stride(0),
          .head_stride = stride(1),
          .row_stride = stride(2),
          .column_stride = stride(3)};
}

kernels::Heads heads_of(const at::Tensor& tensor) {
  return heads_at(tensor.const_data_ptr(), tensor);
}

kernels::WrittenHeads written_heads(const at::Tensor& tensor) {
  return heads_at(tensor.mutable_data_ptr(), tensor);
}

// Laid out like `tensor` if that keeps the rows contiguous.
at::Tensor empty_heads_like(const at::Tensor& tensor) {
  const at::Tensor like = at::empty_like(tensor);
  return are_equal(like.sym_stride(3), 1) ? like
                                          : at::empty_like(tensor, at::MemoryFormat::Contiguous);
}

at::SymDimVector score_shape(const at::Tensor& query, const at::Tensor& key) {
  return {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
}

// `tensors` are (query, key, value, mask), here and below.
kernels::Attention attention_problem(const variable_list& tensors,
                                     const AttentionSettings& settings) {
  const auto size = [&](size_t i, int64_t dimension) {
    return static_cast<size_t>(tensors[i].size(dimension));
  };
  const at::Tensor& mask = tensors[3];
  return {.batch = size(0, 0),
          .heads = size(0, 1),
          .key_heads = size(1, 1),
          .queries = size(0, 2),
          .keys = size(1, 2),
          .width = size(0, 3),
          .query = heads_of(tensors[0]),
          .key = heads_of(tensors[1]),
          .value = heads_of(tensors[2]),
          .mask = mask.defined() ? heads_of(mask.expand_symint(score_shape(tensors[0], tensors[1])))
                                 : kernels::Heads{},
          .mask_is_boolean = mask.defined() && mask.scalar_type() == at::kBool,
          .causal = settings.causal,
          .scale = static_cast<float>(settings.scale),
          .dropout = settings.draw.for_kernel()};
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double probability,
                     const std::optional<at::Tensor>& seed, bool causal, double scale, bool flash) {
  // In the layout that PyTorch's own kernels give, which a later `view` may count on.
  at::Tensor output =
      flash ? empty_heads_like(query) : at::empty_like(query, at::MemoryFormat::Contiguous);
  if (output.is_meta()) return output;
  RECORD_FUNCTION("mezzo::attention", {});
  const AttentionSettings settings = {
      .draw = {.probability = probability, .key = seed}, .causal = causal, .scale = scale};
  kernels::attend(attention_problem({query, key, value, mask.value_or(at::Tensor())}, settings),
                  written_heads(output), torch_threads());
  return output;
}

// Of the query, the key, the value and, with `for_mask`, the mask. The engine sums the mask's over
// the dimensions that were broadcast.
variable_list attention_backward(const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                 double probability, const std::optional<at::Tensor>& seed,
                                 bool causal, double scale, const at::Tensor& gradient,
                                 bool for_mask) {
  variable_list results = {empty_heads_like(query), empty_heads_like(key), empty_heads_like(value)};
  if (for_mask) {
    results.push_back(at::empty_symint(score_shape(query, key), query.options().dtype(at::kFloat)));
  }
  if (results[0].is_meta()) return results;
  RECORD_FUNCTION("mezzo::attention_backward", {});
  const AttentionSettings settings = {
      .draw = {.probability = probability, .key = seed}, .causal = causal, .scale = scale};
  kernels::attend_backward(
      attention_problem({query, key, value, mask.value_or(at::Tensor())}, settings),
      heads_of(gradient),
      {.query = written_heads(results[0]),
       .key = written_heads(results[1]),
       .value = written_heads(results[2]),
       .mask = for_mask ? written_heads(results[3]) : kernels::WrittenHeads{}},
      torch_threads());
  return results;
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  const std::string problem =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, float probability, Tensor? seed, "
      "bool causal, float scale";
  define_graph_op(library, "attention(" + problem + ", bool flash) -> Tensor",
                  torch::CppFunction(attention));
  define_graph_op(library,
                  "attention_backward(" + problem + ", Tensor gradient, bool for_mask) -> Tensor[]",
                  torch::CppFunction(attention_backward));
}

template <auto kKernel>
auto call_on(const char* op, const variable_list& tensors, const AttentionSettings& settings,
             const auto&... rest) {
  return call_graph_op<kKernel>(op, tensors[0], tensors[1], tensors[2], optional_tensor(tensors[3]),
                                settings.draw.probability, settings.draw.key, settings.causal,
                                settings.scale, rest...);
}

at::Tensor attend(const variable_list& tensors, const AttentionSettings& settings) {
  return call_on<attention>("mezzo::attention", tensors, settings, settings.flash);
}

at::Tensor attend_by_formula(const variable_list& tensors, const AttentionSettings& settings) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  const int64_t group = tensors[0].size(1) / tensors[1].size(1);
  at::Tensor scores =
      tensors[0].matmul(tensors[1].repeat_interleave(group, 1).mT()).mul(settings.scale);
  const at::Tensor mask =
      settings.causal ? at::ones({scores.size(2), scores.size(3)}, at::kBool).tril() : tensors[3];
  if (mask.defined()) {
    scores = mask.scalar_type() == at::kBool ? scores.where(mask, kHidden) : scores.add(mask);
  }
  at::Tensor weights = at::_safe_softmax(scores, -1).contiguous();
  if (settings.draw.key) weights = dropped(weights, settings.draw, weights.sym_strides());
  return weights.matmul(tensors[2].repeat_interleave(group, 1));
}

struct Attention : Function<Attention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask,
                            const AttentionSettings* settings) {
    const variable_list tensors = {query, key, value, mask.value_or(at::Tensor())};
    save_typed(context, tensors);
    save_notes(context, *settings);
    return attend(tensors, *settings);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const AttentionSettings& settings = saved_notes<AttentionSettings>(context);
    const auto formula = [&](const variable_list& in) {
      return variable_list{attend_by_formula(in, settings)};
    };
    const bool for_mask = saved[3].defined() && context->needs_input_grad(3);
    variable_list results = graph_op_needs_formula(gradients)
                                ? differentiate(formula, context, saved, gradients)
                                : call_on<attention_backward>("mezzo::attention_backward", saved,
                                                              settings, gradients[0], for_mask);
    results.resize(5);
    return results;
  }
};

// Where PyTorch would not save the caller's own mask, the caller is free to change it.
std::optional<at::Tensor> mask_to_save(const at::Tensor& mask, const AttentionSettings& settings) {
  if (!mask.defined()) return std::nullopt;
  const bool shared = mask.requires_grad() || (settings.flash && mask.is_floating_point());
  return shared ? mask : mask.clone();
}

bool is_ordinary_attention(const variable_list& tensors, bool causal, bool grouped) {
  const at::Tensor& query = tensors[0];
  const at::Tensor& key = tensors[1];
  const at::Tensor& mask = tensors[3];
  const auto agree = [](const at::Tensor& a, const at::Tensor& b, int64_t axis) {
    return are_equal(a.sym_size(axis), b.sym_size(axis));
  };
  const auto fits = [&](const at::Tensor& t) {
    return t.dim() == 4 && TORCH_GUARD_OR_FALSE(t.sym_numel().sym_gt(0)) &&
           t.scalar_type() == query.scalar_type() && agree(t, query, 0) && agree(t, query, 3);
  };
  if (!is_16_bit(query.scalar_type()) || !fits(query) || !fits(key) || !fits(tensors[2]) ||
      !agree(key, tensors[2], 1) || !agree(key, tensors[2], 2) ||
      !(grouped ? are_equal(query.sym_size(1) % key.sym_size(1), 0) : agree(query, key, 1))) {
    return false;
  }
  return !mask.defined() || (!causal && mask.dim() >= 2 &&
                             (mask.scalar_type() == at::kBool || find_dtype(mask.scalar_type())) &&
                             is_expandable(mask, score_shape(query, key)));
}

}  // namespace

// (query, key, value, mask, dropout, causal, scale, grouped)
bool fuse_attention(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const variable_list tensors = {a[0].toTensor(), a[1].toTensor(), a[2].toTensor(),
                                 optional_tensor(a[3]).value_or(at::Tensor())};
  if (!fits_graph_ops(call) || !is_ordinary_attention(tensors, a[5].toBool(), a[7].toBool()))
    return false;
  // With dropout PyTorch computes in fp32 on every CPU, and saves all the scores.
  const double probability = a[4].toDouble();
  const c10::SymInt scores =
      tensors[0].sym_numel() / tensors[0].sym_size(3) * tensors[1].sym_size(2);
  if (probability == 0 ? !has_own_products(tensors[0].scalar_type())
                       : !draws_own_mask(probability, scores)) {
    return false;
  }
  finish_with(call, [&](auto /*arguments*/) {
    const auto width = static_cast<double>(tensors[0].sym_size(3).guard_int(__FILE__, __LINE__));
    const int64_t backend =
        at::native::_fused_sdp_choice_cpp(tensors[0], tensors[1], tensors[2], optional_tensor(a[3]),
                                          probability, a[5].toBool(), std::nullopt, a[7].toBool());
    const AttentionSettings settings = {
        .draw = draw_dropout(probability, tensors[0]),
        .causal = a[5].toBool(),
        .scale = a[6].toOptional<double>().value_or(1 / std::sqrt(width)),
        .flash = backend == static_cast<int64_t>(at::SDPBackend::flash_attention)};
    const auto records = [](const at::Tensor& t) { return t.defined() && records_gradient(t); };
    return std::ranges::any_of(tensors, records)
               ? Attention::apply(tensors[0], tensors[1], tensors[2],
                                  mask_to_save(tensors[3], settings), &settings)
               : attend(tensors, settings);
  });
  return true;
}

}  // namespace mezzo
