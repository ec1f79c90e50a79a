#include "torch/routes/table.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "torch/routes/routes.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

constexpr Routes on_cpu(Route route) { return {.cpu = route}; }
constexpr Routes on_cuda(Route route) { return {.cuda = route}; }
constexpr Routes on_both(Route route) { return {.cpu = route, .cuda = route}; }

constexpr Routes kRecurrent = {.cpu = run_recomputed, .cuda = run_recurrence_on_gpu};

constexpr auto kRoutes = std::to_array<std::pair<std::string_view, Routes>>({
    {"aten::mm", on_cpu(run_product_widened)},
    {"aten::bmm", on_cpu(run_product_widened)},
    {"aten::addmm", on_cpu(run_product_widened)},
    {"aten::baddbmm", on_cpu(run_product_widened)},
    {"aten::convolution", on_cpu(run_convolution_widened)},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", on_cpu(run_flash_attention_widened)},
    {"aten::_scaled_dot_product_attention_math", on_cpu(run_math_attention_widened)},
    // Step by step, their state and the gradients of their weights would be summed in 16 bits.
    {"aten::lstm", kRecurrent},
    {"aten::gru", kRecurrent},
    {"aten::rnn_tanh", kRecurrent},
    {"aten::rnn_relu", kRecurrent},
    // Their kernels would round the weights, or sum their gradients in 16 bits.
    {"aten::layer_norm", on_both(run_in_parts)},
    {"aten::native_layer_norm", on_both(run_layer_norm)},
    {"aten::group_norm", on_cuda(run_in_parts)},
    {"aten::native_group_norm", on_cuda(run_group_norm)},
    {"aten::rms_norm", {.cpu = run_recomputed, .cuda = run_rms_norm_on_gpu}},
    {"aten::_fused_rms_norm", {.cpu = run_recomputed, .cuda = run_fused_rms_norm}},
    // Their backward kernels sum in 16 bits.
    {"aten::embedding", {.cpu = run_embedding, .cuda = run_embedding_on_gpu}},
    {"aten::embedding_bag", on_both(run_embedding_bag)},
    {"aten::index", on_both(run_index)},
    {"aten::_unsafe_index", on_both(run_index)},
    {"aten::_unsafe_masked_index", on_both(run_widened_for_backward)},
    {"aten::index_select", on_both(run_with_fp32_gradient)},
    {"aten::gather", on_both(run_gather)},
    {"aten::take", on_both(run_widened_for_backward)},
    {"aten::take_along_dim", on_both(run_with_fp32_gradient)},
    {"aten::repeat_interleave", on_both(run_with_fp32_gradient)},
    {"aten::cummax", on_cuda(run_widened_for_backward)},
    {"aten::cummin", on_cuda(run_widened_for_backward)},
    {"aten::pad", on_both(run_pad)},
    {"aten::replication_pad1d", on_both(run_widened_for_backward)},
    {"aten::replication_pad2d", on_both(run_widened_for_backward)},
    {"aten::replication_pad3d", on_both(run_widened_for_backward)},
    {"aten::upsample_linear1d", on_cuda(run_with_fp32_gradient)},
    {"aten::upsample_bilinear2d", on_cuda(run_with_fp32_gradient)},
    {"aten::upsample_bicubic2d", on_cuda(run_with_fp32_gradient)},
    {"aten::upsample_trilinear3d", on_cuda(run_with_fp32_gradient)},
    {"aten::adaptive_avg_pool1d", on_cuda(run_adaptive_pool)},
    {"aten::adaptive_avg_pool2d", on_cuda(run_adaptive_pool)},
    {"aten::_adaptive_avg_pool2d", on_cuda(run_widened_for_backward)},
    {"aten::adaptive_max_pool1d", on_cuda(run_adaptive_pool)},
    {"aten::adaptive_max_pool2d", on_cuda(run_adaptive_pool)},
    {"aten::adaptive_max_pool3d", on_cuda(run_adaptive_pool)},
    {"aten::fractional_max_pool2d", on_cuda(run_widened_for_backward)},
    {"aten::fractional_max_pool3d", on_cuda(run_widened_for_backward)},
    {"aten::max_pool3d", on_cuda(run_max_pool3d)},
    {"aten::max_pool3d_with_indices", on_cuda(run_max_pool3d)},
    // Their forward kernels do.
    {"aten::index_add", on_both(run_accumulation)},
    {"aten::index_put", on_both(run_accumulation)},
    {"aten::_unsafe_index_put", on_both(run_accumulation)},
    {"aten::_unsafe_masked_index_put_accumulate", on_both(run_accumulation)},
    {"aten::index_reduce", on_cuda(run_accumulation)},
    {"aten::put", on_both(run_accumulation)},
    {"aten::scatter", on_cuda(run_accumulation)},
    {"aten::scatter_add", on_cuda(run_accumulation)},
    {"aten::scatter_reduce", on_cuda(run_accumulation)},
    {"aten::col2im", on_cpu(run_accumulation)},
    // In torch 2.11 its backward fails if `dtype` is not the input's type.
    {"aten::cumprod", on_both(run_widened_for_backward)},
});

}  // namespace

Routes routes_of(const c10::OperatorHandle& op, const OpFacts& facts) {
  if (facts.custom) return on_both(run_in_parts);
  const c10::FunctionSchema& schema = op.schema();
  if (facts.name == "aten::scatter" && !schema.argumentIndexWithName("reduce")) return {};
  // Repeating each element equally often is an `expand`, whose backward is a plain sum.
  if (facts.name == "aten::repeat_interleave" && schema.overload_name() == "self_int") return {};
  const auto* const listed =
      std::ranges::find(kRoutes, facts.name, &decltype(kRoutes)::value_type::first);
  const bool in_place = schema.name().ends_with('_');
  if (in_place && listed != kRoutes.end() && listed->second.cuda == run_accumulation)
    return listed->second;
  if (schema.is_mutable()) return {};
  // An overload that takes a type for its result chooses its own kernel.
  if (facts.multiplies && schema.argumentIndexWithName("out_dtype")) return {};
  if (listed != kRoutes.end()) return listed->second;
  if (!facts.multiplies) return {};
  const bool is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  return on_cpu(is_composite ? run_in_parts : run_recomputed);
}

void run_on_route(Call& call, at::ScalarType type) {
  const OpFacts& facts = call.facts();
  const bool on_cpu = call.device() == at::kCPU;
  const Route route = on_cpu ? facts.routes.cpu : facts.routes.cuda;
  const bool is_cpu_product = on_cpu && facts.multiplies;
  if (route == nullptr || !is_16_bit(type) || (is_cpu_product && !widens(type))) {
    call.run();
    return;
  }
  if (is_cpu_product) warn_once_of_widening(type);
  route(call);
}

}  // namespace mezzo
