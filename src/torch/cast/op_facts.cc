#include "torch/cast/op_facts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "core/op_table.h"
#include "torch/cast/value_facts.h"
#include "torch/fused/fused.h"
#include "torch/routes/table.h"

namespace mezzo {
namespace {

using Names = std::initializer_list<std::string_view>;

// Libraries whose ops hold no model arithmetic, or come after its types are settled.
const Names kUncastLibraries = {"mezzo",
                                "c10d",
                                "_c10d_functional",
                                "_c10d_functional_autograd",
                                "c10d_functional",
                                "symm_mem",
                                "fsdp",
                                "_dtensor",
                                "profiler",
                                "prims",
                                "rngprims",
                                "debugprims",
                                "inductor",
                                "inductor_prims",
                                "quantized",
                                "_quantized",
                                "quantization",
                                "bitsandbytes",
                                "quantized_decomposed",
                                "sparse",
                                "onednn",
                                "mkl",
                                "mkldnn",
                                "mkldnn_prepacked",
                                "static_runtime",
                                "export",
                                "debug_mode_ops",
                                "streams",
                                "_test"};

const Names kProductFamilies = {"matmul", "conv", "attention", "rnn"};
const Names kFp32InsideFamilies = {"softmax",    "layer_norm", "rms_norm",
                                   "batch_norm", "group_norm", "instance_norm"};

// Exceptions to the rule that ops tagged as pointwise, and only they, promote their inputs.
const Names kPointwiseOfOneType = {"aten::lerp", "aten::heaviside", "aten::masked_fill",
                                   "aten::where"};
const Names kAlsoPromoting = {"aten::bernoulli"};

constexpr auto kFused = std::to_array<std::pair<std::string_view, Fused>>({
    {"aten::cross_entropy_loss", {.run = fuse_cross_entropy, .op_class = OpClass::fp32}},
    {"aten::layer_norm", {.run = fuse_layer_norm, .op_class = OpClass::mixed}},
    {"aten::rms_norm", {.run = fuse_rms_norm, .op_class = OpClass::mixed}},
    {"aten::batch_norm", {.run = fuse_batch_norm, .op_class = OpClass::mixed}},
    {"aten::dropout", {.run = fuse_dropout, .op_class = OpClass::follow}},
    {"aten::max_pool2d", {.run = fuse_max_pool, .op_class = OpClass::follow}},
    {"aten::gelu", {.run = fuse_gelu, .op_class = OpClass::follow}},
    {"aten::silu", {.run = fuse_silu, .op_class = OpClass::follow}},
    {"aten::linear", {.run = fuse_linear, .op_class = OpClass::low}},
    {"aten::scaled_dot_product_attention", {.run = fuse_attention, .op_class = OpClass::low}},
    {"aten::lstm", {.run = fuse_recurrence, .op_class = OpClass::low}},
    {"aten::gru", {.run = fuse_recurrence, .op_class = OpClass::low}},
});

bool contains(Names names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

bool is_fill(const ValueFacts& values, size_t index) {
  return std::ranges::any_of(values.numbers, [&](const NumberArgument& number) {
    return number.index == index && number.meaning == Meaning::fill;
  });
}

// For the argument after those that have their roles.
Role role_of(const c10::Argument& argument, const OpFacts& facts, std::string_view family) {
  const std::string& name = argument.name();
  const bool is_norm = facts.fp32_inside && family != "softmax";
  if (is_norm && (name == "running_mean" || name == "running_var")) return Role::statistic;
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) return Role::written;
  if (is_fill(*facts.values, facts.roles.size())) return Role::fill;
  if (!holds_tensors(argument.type())) return Role::other;
  if (is_norm && (name == "weight" || name == "bias")) return Role::parameter;
  return family == "attention" && name == "attn_mask" ? Role::mask : Role::input;
}

Fused fused_of(const c10::OperatorHandle& op, const OpFacts& facts) {
  const auto* const listed =
      std::ranges::find(kFused, facts.name, &decltype(kFused)::value_type::first);
  return listed == kFused.end() || op.schema().is_mutable() ? Fused{} : listed->second;
}

}  // namespace

std::shared_ptr<OpFacts> facts_about(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = canonical_op_name(schema.name());
  const KnownOp* known = find_op(name);
  const auto takes_tensors = [](const c10::Argument& arg) { return holds_tensors(arg.type()); };
  const bool is_never_cast = (known != nullptr && known->fixed) ||
                             std::ranges::none_of(schema.arguments(), takes_tensors) ||
                             contains(kUncastLibraries, name.substr(0, name.find("::")));
  const std::string_view family = known != nullptr ? known->family : std::string_view();
  ValueFacts values = value_facts_about(schema, name, family);
  if (is_never_cast && !has_chosen_type(values.kind)) return nullptr;
  static std::atomic<size_t> count = 0;
  auto facts = std::make_shared<OpFacts>();
  facts->index = count++;
  facts->name = name;
  facts->values = std::make_shared<const ValueFacts>(std::move(values));
  facts->custom = known == nullptr;
  facts->promotes = op.hasTag(at::Tag::pointwise) ? !contains(kPointwiseOfOneType, name)
                                                  : contains(kAlsoPromoting, name);
  facts->multiplies = contains(kProductFamilies, family);
  facts->fp32_inside = contains(kFp32InsideFamilies, family);
  facts->random = op.hasTag(at::Tag::nondeterministic_seeded);
  facts->routes = routes_of(op, *facts);
  facts->fused = fused_of(op, *facts);
  if (!facts->custom) facts->dtype_argument = schema.argumentIndexWithName("dtype");
  if (family == "embedding") facts->sparse_argument = schema.argumentIndexWithName("sparse");
  for (const c10::Argument& argument : schema.arguments()) {
    facts->roles.push_back(role_of(argument, *facts, family));
    facts->keeps_statistics |= facts->roles.back() == Role::statistic;
  }
  return facts;
}

}  // namespace mezzo
