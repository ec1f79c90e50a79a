#include "onnx/plan/targets.h"

#include <algorithm>

#include "onnx/plan/fp32_constraints.h"

namespace mezzo::onnx {
namespace {

// ONNX Runtime's CPU provider has no arithmetic in bf16.
constexpr std::string_view kBf16OnCpu =
    "Cast Concat Constant Flatten Gather GatherElements GatherND Identity Reshape Shape Slice "
    "Split Squeeze Transpose Unsqueeze";

// It puts casts around an fp16 node for which it has only an fp32 kernel. That fails where an
// attribute gives the result's type.
constexpr std::string_view kNoFp16OnCpu =
    "Bernoulli BlackmanWindow EyeLike HammingWindow HannWindow MelWeightMatrix RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike";

NodeId reader_of(const Graph& graph, const Node& node, std::string_view op) {
  if (node.outputs[0].value == kNone) return kNone;
  const auto& readers = graph.values[node.outputs[0].value].consumers;
  const auto found =
      std::ranges::find_if(readers, [&](NodeId id) { return is_any_of(graph.nodes[id], op); });
  return found == readers.end() ? kNone : *found;
}

// These have fp16 kernels that stop at run time, or that compute something else.
bool is_broken_on_cpu(const Node& node) {
  if (is_any_of(node, "Attention")) {
    return attribute_of(node, "q_num_heads") || node.outputs.size() > 3;
  }
  return scatters_with_reduction(node);
}

// ONNX Runtime 1.24 crashes while it tries to fuse such a Transpose through the cast that it has
// put before the MatMul. PyTorch exports one after every batch_first RNN.
bool moves_batch_for_product(const Graph& graph, const Node& node) {
  if (!is_any_of(node, "Transpose")) return false;
  const auto attribute = attribute_of(node, "perm");
  const auto* order = attribute ? std::get_if<std::vector<double>>(&*attribute) : nullptr;
  return order != nullptr && order->size() > 2 && order->front() == 1 &&
         reader_of(graph, node, "MatMul") != kNone;
}

// Its fusion of norms fails on the cast that it puts before an fp16 exponent.
bool squares_for_norm(const Graph& graph, const Node& node) {
  return is_any_of(node, "Pow") && reader_of(graph, node, "ReduceMean") != kNone;
}

}  // namespace

bool target_runs(Target target, const Graph& graph, const Node& node, Dtype dtype) {
  if (target == Target::generic) return true;
  switch (dtype) {
    case Dtype::bf16:
      return is_any_of(node, kBf16OnCpu);
    case Dtype::fp16:
      return !is_any_of(node, kNoFp16OnCpu) && !is_broken_on_cpu(node) &&
             !moves_batch_for_product(graph, node) && !squares_for_norm(graph, node);
    case Dtype::fp32:
      break;
  }
  return true;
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
