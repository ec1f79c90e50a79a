#pragma once

// What ONNX Runtime's optimiser does to a model as it loads it.

#include <vector>

#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// Nodes that should have the type of a value, because runtimes fuse them as if they had.
struct SameTypeGroup {
  ValueId value = kNone;
  std::vector<NodeId> nodes;
};

// ONNX Runtime turns a layer norm that is spelled out into one op, casts and all, and then refuses
// that op if its input, scale and bias differ in type.
std::vector<SameTypeGroup> find_same_type_groups(const Graph& graph);

// ONNX Runtime 1.24 crashes while it tries to fuse such a Transpose through the cast that it has
// put before the MatMul. PyTorch exports one after every batch_first RNN.
bool moves_batch_for_product(const Graph& graph, const Node& node);

// Its fusion of norms fails on the cast that it puts before an fp16 exponent.
bool squares_for_norm(const Graph& graph, const Node& node);

}  // namespace mezzo::onnx
