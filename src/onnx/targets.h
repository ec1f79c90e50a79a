#pragma once

// Which 16-bit kernels exist. Whether one is safe to use is for the policy to say.

#include "mezzo/onnx.h"
#include "onnx/graph.h"

namespace mezzo::onnx {

// Asked only of a node whose schema allows the type.
bool target_runs(Target target, const Graph& graph, const Node& node, Dtype dtype);

}  // namespace mezzo::onnx
