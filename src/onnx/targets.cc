#include "onnx/targets.h"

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

}  // namespace

bool target_runs(Target target, const Node& node, Dtype dtype) {
  if (target == Target::generic) return true;
  if (dtype == Dtype::bf16) return is_any_of(node, kBf16OnCpu);
  return !is_any_of(node, kNoFp16OnCpu) && !is_broken_on_cpu(node);
}

}  // namespace mezzo::onnx
