#include "tune/describe.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/decision.h"
#include "core/formats.h"
#include "onnx/io/weights.h"
#include "onnx/plan/sizes.h"
#include "onnx/rewrite/provider_fallback.h"
#include "tune/run/growth.h"

namespace mezzo::onnx {
namespace {

std::optional<Dtype> type_of(const Graph& graph, const Plan* plan, ValueId value) {
  if (value == kNone) return std::nullopt;
  return plan != nullptr && plan->low_values[value] ? plan->dtype
                                                    : dtype_of(graph.values[value].type);
}

// Nothing for a node that only looks at a floating tensor's shape, or has none.
std::optional<Dtype> type_of_node(const Graph& graph, const Plan* plan, NodeId id) {
  const Node& node = graph.nodes[id];
  if (in_families(node, "query")) return std::nullopt;
  const bool casts = in_families(node, "conversion");
  for (const auto* operands : {casts ? &node.outputs : &node.inputs, &node.outputs}) {
    for (const Operand& operand : *operands) {
      const auto dtype = type_of(graph, nullptr, operand.value);
      if (dtype)
        return plan != nullptr && plan->nodes[id].low && dtype == Dtype::fp32 ? plan->dtype : dtype;
    }
  }
  // The types around an unknown op may be unknown too.
  return node.family.empty() && node.proto != nullptr ? std::optional(Dtype::fp32) : std::nullopt;
}

Range range_of(const kernels::Extent& extent) {
  if (largest_magnitude(extent) == 0) return {};
  return {.smallest = extent.smallest,
          .typical = std::sqrt(extent.sum_of_squares / static_cast<double>(extent.finite)),
          .largest = largest_magnitude(extent)};
}

TensorReport describe_tensor(const Graph& graph, const Evidence& evidence, const Value& value) {
  const Node& producer = graph.nodes[value.producer];
  TensorReport tensor = {.name = value.name,
                         .graph = graph.graphs[value.graph].path,
                         .node = producer.proto == nullptr ? "" : name_of(graph, producer),
                         .weight = producer.role == Role::weight};
  if (const auto& extent = (*evidence.extents)[value.producer]) tensor.range = range_of(*extent);
  for (const Observations* observations : {evidence.converted, evidence.reference}) {
    const Observation* seen = observations == nullptr ? nullptr : observations->find(value);
    if (seen == nullptr) continue;
    tensor.range = range_of(seen->extent);
    if (!seen->writer.empty()) tensor.node = seen->writer;
  }
  return tensor;
}

// Whether a rule could give the node that writes the value more bits.
bool can_blame(const Graph& graph, const Evidence& evidence, ValueId id) {
  const Observation* original = evidence.reference->find(graph.values[id]);
  if (original == nullptr || original->writer.empty()) return false;
  const NodeId writer = graph.values[id].producer;
  if (evidence.plan != nullptr)
    return std::ranges::count(evidence.plan->nodes[writer].reads, std::optional(true)) > 0;
  const auto is_narrow = [&](const Operand& operand) {
    return operand.value != kNone && has_16_bits(graph.values[operand.value].type);
  };
  const auto is_widened_weight = [&](const Operand& operand) {
    if (operand.value == kNone) return false;
    const Node& cast = graph.nodes[graph.values[operand.value].producer];
    return is_any_of(cast, "Cast") && is_narrow(cast.inputs[0]) &&
           graph.nodes[input_of(graph, cast, 0)->producer].role == Role::weight;
  };
  return std::ranges::any_of(graph.nodes[writer].inputs, is_narrow) ||
         std::ranges::any_of(graph.nodes[writer].inputs, is_widened_weight);
}

void describe_tensors(const Graph& graph, const Evidence& evidence, Report& report) {
  std::vector<ValueError> errors(graph.values.size());
  if (evidence.reference != nullptr) {
    errors = errors_along(graph, *evidence.reference, *evidence.converted);
    pass_blame_back(graph, [&](ValueId id) { return can_blame(graph, evidence, id); }, errors);
  }
  double growth = 0;
  report.tensors.reserve(graph.values.size());
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const auto dtype = type_of(graph, evidence.plan, id);
    if (!dtype) continue;
    TensorReport& tensor =
        report.tensors.emplace_back(describe_tensor(graph, evidence, graph.values[id]));
    tensor.dtype = *dtype;
    tensor.error = errors[id].error;
    tensor.error_share = errors[id].growth;
    growth += tensor.error_share;
  }
  for (TensorReport& tensor : report.tensors) tensor.error_share /= growth > 0 ? growth : 1;
}

}  // namespace

void describe(const Graph& graph, const Evidence& evidence, Report& report) {
  report.nodes.reserve(graph.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    const auto dtype = type_of_node(graph, evidence.plan, id);
    if (node.proto == nullptr || !dtype) continue;
    std::string_view reason = "the model has it so";
    if (evidence.plan != nullptr && (dtype == Dtype::fp32 || evidence.plan->nodes[id].low))
      reason = evidence.plan->nodes[id].reason;
    report.nodes.push_back({.name = name_of(graph, node),
                            .op = std::string(short_op(node)),
                            .graph = graph.graphs[node.graph].path,
                            .dtype = *dtype,
                            .reason = as_clause(reason)});
  }
  describe_tensors(graph, evidence, report);
}

Conversion sum_up(const Graph& graph, const Plan& plan, Target target) {
  Conversion conversion = {.dtype = plan.dtype};
  const std::vector<double> elements = estimate_elements(graph);
  double work = 0;
  double low_work = 0;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (const auto dtype = is_product(node) ? type_of_node(graph, &plan, id) : std::nullopt) {
      work += estimate_work(graph, node, elements);
      if (dtype != Dtype::fp32) low_work += estimate_work(graph, node, elements);
    }
    if (node.tensor == nullptr || node.role == Role::op) continue;
    if (const auto dtype = type_of(graph, &plan, node.outputs[0].value)) {
      const std::int64_t bytes =
          count_of(*node.tensor) * static_cast<std::int64_t>(mezzo::size_of(*dtype));
      conversion.weight_bytes += bytes;
      if (dtype != Dtype::fp32) conversion.low_weight_bytes += bytes;
    }
  }
  if (work > 0) conversion.low_arithmetic = low_work / work;
  if (plan.dtype == Dtype::bf16 && (target == Target::generic || target == Target::plugin))
    conversion.plugin = plugin_coverage(graph, &plan);
  return conversion;
}

PluginCoverage plugin_coverage(const Graph& graph, const Plan* plan) {
  const std::vector<double> elements = estimate_elements(graph);
  const std::vector<bool> constant = find_constant_nodes(graph);
  double work = 0;
  double taken_work = 0;
  std::set<std::string> fallbacks;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    const auto dtype =
        node.role == Role::op && !constant[id] ? type_of_node(graph, plan, id) : std::nullopt;
    if (!dtype || in_families(node, "conversion")) continue;
    const bool is_taken = dtype != Dtype::fp16 && (dtype == Dtype::bf16 || !is_product(node)) &&
                          provider_computes(signature_of(graph, node));
    if (!is_taken) fallbacks.emplace(short_op(node));
    if (!is_product(node)) continue;
    work += estimate_work(graph, node, elements);
    if (is_taken) taken_work += estimate_work(graph, node, elements);
  }
  return {.arithmetic = work > 0 ? std::optional(taken_work / work) : std::nullopt,
          .fallbacks = {fallbacks.begin(), fallbacks.end()}};
}

}  // namespace mezzo::onnx
