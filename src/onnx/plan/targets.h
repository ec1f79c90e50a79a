#pragma once

// Which 16-bit kernels exist. Whether one is safe to use is for the policy to say.

#include <vector>

#include "mezzo/onnx.h"
#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// Asked only of a node whose schema allows the type.
bool target_runs(Target target, const Graph& graph, const Node& node, Dtype dtype);

// Nodes that should have the type of a value, because runtimes fuse them as if they had.
struct SameTypeGroup {
  ValueId value = kNone;
  std::vector<NodeId> nodes;
};

// ONNX Runtime turns a layer norm that is spelled out into one op, casts and all, and then refuses
// that op if its input, scale and bias differ in type.
std::vector<SameTypeGroup> find_same_type_groups(const Graph& graph);

}  // namespace mezzo::onnx
