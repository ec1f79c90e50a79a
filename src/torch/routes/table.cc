#include "torch/routes/table.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "core/op_table.h"
#include "torch/routes/cells.h"
#include "torch/routes/native.h"
#include "torch/routes/routes.h"
#include "torch/routes/sparse.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

constexpr Routes on_cpu(Route route) { return {.cpu = route}; }
constexpr Routes on_cuda(Route route) { return {.cuda = route}; }
constexpr Routes on_both(Route route) { return {.cpu = route, .cuda = route}; }

template <bool (*is_native)(const Call&), Route route>
void run_unless(Call& call) {
  is_native(call) ? call.run() : route(call);
}

template <Route route>
constexpr Routes kOnPlainCpu = on_cpu(run_unless<multiplies_natively, route>);

template <Route route>
constexpr Routes kOnOwnGemm = on_cpu(run_unless<leaves_product_to_torch, route>);

constexpr Routes kRecurrent = {.cpu = run_recurrence, .cuda = run_recurrence_on_gpu};
constexpr Routes kAdaptivePool = {.cpu = run_adaptive_pool, .cuda = run_adaptive_pool_on_gpu};
constexpr Routes kMaxPool3d = {.cpu = run_sliding_pool, .cuda = run_max_pool3d_on_gpu};
// The CPU's kernel also places its windows in 16 bits.
constexpr Routes kFractionalPool = {.cpu = run_between_casts, .cuda = run_widened_for_backward};

constexpr auto kRoutes = std::to_array<std::pair<std::string_view, Routes>>({
    {"aten::mm", kOnOwnGemm<run_product_widened>},
    {"aten::bmm", kOnOwnGemm<run_product_widened>},
    {"aten::addmm", kOnOwnGemm<run_product_widened>},
    {"aten::baddbmm", kOnOwnGemm<run_product_widened>},
    {"aten::convolution", on_cpu(run_convolution)},
    {"aten::_convolution", on_cpu(run_convolution)},
    {"aten::mkldnn_convolution", kOnPlainCpu<run_recomputed>},
    {"aten::scaled_dot_product_attention", on_cpu(run_unless<attends_natively, run_in_parts>)},
    {"aten::_scaled_dot_product_flash_attention_for_cpu",
     on_cpu(run_unless<attends_natively, run_flash_attention_widened>)},
    {"aten::_scaled_dot_product_attention_math", kOnPlainCpu<run_math_attention_widened>},
    // They add up their products one by one in 16 bits.
    {"aten::addbmm", on_both(run_recomputed)},
    {"aten::addbmm_", on_both(run_accumulation)},
    {"aten::bilinear", on_both(run_in_parts)},
    {"aten::_trilinear", on_both(run_recomputed)},
    // Step by step, their state and the gradients of their weights would be summed in 16 bits.
    {"aten::lstm", kRecurrent},
    {"aten::gru", kRecurrent},
    {"aten::rnn_tanh", kRecurrent},
    {"aten::rnn_relu", kRecurrent},
    {"aten::lstm_cell", on_both(run_cell)},
    {"aten::gru_cell", on_both(run_cell)},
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
    {"aten::adaptive_avg_pool1d", kAdaptivePool},
    {"aten::adaptive_avg_pool2d", kAdaptivePool},
    {"aten::_adaptive_avg_pool2d", {.cpu = run_adaptive_pool, .cuda = run_widened_for_backward}},
    {"aten::adaptive_max_pool1d", kAdaptivePool},
    {"aten::adaptive_max_pool2d", kAdaptivePool},
    {"aten::adaptive_max_pool3d", kAdaptivePool},
    {"aten::fractional_max_pool2d", kFractionalPool},
    {"aten::fractional_max_pool3d", kFractionalPool},
    {"aten::avg_pool1d", on_cpu(run_sliding_pool)},
    {"aten::avg_pool2d", on_cpu(run_sliding_pool)},
    {"aten::max_pool1d", on_cpu(run_sliding_pool)},
    {"aten::max_pool1d_with_indices", on_cpu(run_sliding_pool)},
    {"aten::max_pool2d", on_cpu(run_sliding_pool)},
    {"aten::max_pool2d_with_indices", on_cpu(run_sliding_pool)},
    {"aten::max_pool3d", kMaxPool3d},
    {"aten::max_pool3d_with_indices", kMaxPool3d},
    {"aten::im2col", on_cpu(run_im2col)},
    // Their forward kernels do.
    {"aten::index_add", on_both(run_accumulation)},
    {"aten::index_put", on_both(run_accumulation)},
    {"aten::_unsafe_index_put", on_both(run_accumulation)},
    {"aten::_unsafe_masked_index_put_accumulate", on_both(run_accumulation)},
    {"aten::index_reduce", on_both(run_accumulation)},
    {"aten::put", on_both(run_accumulation)},
    {"aten::scatter", on_cuda(run_accumulation)},
    {"aten::scatter_add", on_cuda(run_accumulation)},
    {"aten::scatter_reduce", on_cuda(run_accumulation)},
    {"aten::col2im", on_cpu(run_accumulation)},
    // In torch 2.11 its backward fails if `dtype` is not the input's type.
    {"aten::cumprod", on_both(run_widened_for_backward)},
});

std::optional<Routes> listed_routes(std::string_view name) {
  const auto* const listed =
      std::ranges::find(kRoutes, name, &decltype(kRoutes)::value_type::first);
  return listed == kRoutes.end() ? std::nullopt : std::optional(listed->second);
}

Routes routes_of_other_product(const c10::OperatorHandle& op, const OpFacts& facts) {
  const bool is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  // Only `convolution` can tell whether a native CPU's kernel is sound.
  if (find_op(facts.name)->family == "conv") {
    return on_cpu(is_composite ? run_in_parts : run_recomputed);
  }
  return is_composite ? kOnOwnGemm<run_in_parts> : kOnPlainCpu<run_recomputed>;
}

}  // namespace

Routes routes_of(const c10::OperatorHandle& op, const OpFacts& facts) {
  if (facts.custom) return on_both(run_in_parts);
  const c10::FunctionSchema& schema = op.schema();
  if (facts.name == "aten::scatter" && !schema.argumentIndexWithName("reduce")) return {};
  // Repeating each element equally often is an `expand`, whose backward is a plain sum.
  if (facts.name == "aten::repeat_interleave" && schema.overload_name() == "self_int") return {};
  const std::optional<Routes> listed = listed_routes(facts.name);
  if (schema.name().ends_with('_')) {
    if (listed && listed->cuda == run_accumulation) return *listed;
    return listed_routes(schema.name()).value_or(Routes{});
  }
  if (schema.is_mutable()) return {};
  // An overload that takes a type for its result chooses its own kernel.
  if (facts.multiplies && schema.argumentIndexWithName("out_dtype")) return {};
  if (listed) return *listed;
  return facts.multiplies ? routes_of_other_product(op, facts) : Routes{};
}

void run_on_route(Call& call, at::ScalarType type) {
  const OpFacts& facts = call.facts();
  const bool on_cpu = call.device() == at::kCPU;
  Route route = on_cpu ? facts.routes.cpu : facts.routes.cuda;
  if (is_sparse_product(call)) route = run_sparse_product;
  if (route == nullptr || !is_16_bit(type)) {
    call.run();
    return;
  }
  if (on_cpu && facts.multiplies) warn_once_of_widening(type);
  route(call);
}

}  // namespace mezzo
