#include "onnx/targets.h"

#include <algorithm>

#include "onnx/holds.h"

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
  if (!is_any_of(node, "Transpose") || node.outputs[0].value == kNone) return false;
  const auto attribute = attribute_of(node, "perm");
  const auto* order = attribute ? std::get_if<std::vector<double>>(&*attribute) : nullptr;
  return order != nullptr && order->size() > 2 && order->front() == 1 &&
         std::ranges::any_of(graph.values[node.outputs[0].value].consumers,
                             [&](NodeId next) { return is_any_of(graph.nodes[next], "MatMul"); });
}

}  // namespace

bool target_runs(Target target, const Graph& graph, const Node& node, Dtype dtype) {
  if (target == Target::generic) return true;
  if (dtype == Dtype::bf16) return is_any_of(node, kBf16OnCpu);
  return !is_any_of(node, kNoFp16OnCpu) && !is_broken_on_cpu(node) &&
         !moves_batch_for_product(graph, node);
}

}  // namespace mezzo::onnx
