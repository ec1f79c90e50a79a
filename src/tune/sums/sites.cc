#include "tune/sums/sites.h"

#include "onnx/io/weights.h"

namespace mezzo::onnx {
namespace {

// That of the first operand of a known op that has 16 bits.
std::optional<Dtype> narrow_type_of(const Graph& graph, const Node& node) {
  if (node.role != Role::op || node.family.empty()) return std::nullopt;
  for (const auto* operands : {&node.inputs, &node.outputs}) {
    for (const Operand& operand : *operands) {
      if (operand.value != kNone && has_16_bits(graph.values[operand.value].type))
        return dtype_of(graph.values[operand.value].type);
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<SumSite> find_narrow_sums(const Graph& graph, Target target) {
  std::vector<SumSite> sums;
  for (const Node& node : graph.nodes) {
    if (node.role != Role::op || node.outputs.empty() || node.outputs[0].value == kNone) continue;
    const auto dtype = dtype_of(graph.values[node.outputs[0].value].type).value_or(Dtype::fp32);
    if (const auto summation = narrow_sum_of(target, node, dtype))
      sums.push_back({.node = &node, .summation = *summation});
  }
  return sums;
}

std::vector<SumSite> find_narrow_formulas(const Graph& graph, Target target) {
  std::vector<SumSite> formulas;
  for (const Node& node : graph.nodes) {
    const auto dtype = narrow_type_of(graph, node);
    if (dtype && rounds_each_step(target, node, *dtype)) formulas.push_back({.node = &node});
  }
  return formulas;
}

const Node* first_without_kernel(const Graph& graph, Target target) {
  for (const Node& node : graph.nodes) {
    const auto dtype = narrow_type_of(graph, node);
    if (dtype && support_of(target, graph, node, *dtype) == Support::fails) return &node;
  }
  return nullptr;
}

}  // namespace mezzo::onnx
