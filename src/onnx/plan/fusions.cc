#include "onnx/plan/fusions.h"

#include <algorithm>

namespace mezzo::onnx {
namespace {

NodeId reader_of(const Graph& graph, const Node& node, Words op) {
  if (node.outputs[0].value == kNone) return kNone;
  const auto& readers = graph.values[node.outputs[0].value].consumers;
  const auto found =
      std::ranges::find_if(readers, [&](NodeId id) { return is_any_of(graph.nodes[id], op); });
  return found == readers.end() ? kNone : *found;
}

}  // namespace

bool moves_batch_for_product(const Graph& graph, const Node& node) {
  if (!is_any_of(node, "Transpose")) return false;
  const auto attribute = attribute_of(node, "perm");
  const auto* order = attribute ? std::get_if<std::vector<double>>(&*attribute) : nullptr;
  return order != nullptr && order->size() > 2 && order->front() == 1 &&
         reader_of(graph, node, "MatMul") != kNone;
}

bool squares_for_norm(const Graph& graph, const Node& node) {
  return is_any_of(node, "Pow") && reader_of(graph, node, "ReduceMean") != kNone;
}

std::vector<SameTypeGroup> find_same_type_groups(const Graph& graph) {
  const auto writer = [&](const Node& node, std::size_t input) -> const Node& {
    return graph.nodes[input_of(graph, node, input)->producer];
  };
  std::vector<SameTypeGroup> groups;
  for (const Node& quotient : graph.nodes) {
    if (!is_any_of(quotient, "Div") || !is_any_of(writer(quotient, 1), "Sqrt")) continue;
    const Node& centred = writer(quotient, 0);
    if (!is_any_of(centred, "Sub") || !is_any_of(writer(centred, 1), "ReduceMean")) continue;
    const NodeId scale = reader_of(graph, quotient, "Mul");
    const NodeId bias = scale == kNone ? kNone : reader_of(graph, graph.nodes[scale], "Add");
    if (bias != kNone) groups.push_back({.value = centred.inputs[0].value, .nodes = {scale, bias}});
  }
  return groups;
}

}  // namespace mezzo::onnx
