#pragma once

// Decides each node's type. Nothing is changed until the plan is whole.
//   1. Nodes that share a sequence or an optional become one, since no Cast takes those.
//      So do those of a SameTypeGroup, or else parting them costs more than any cast.
//   2. Each node that requires a type joins its side. Where both meet in a sequence, fp32 wins.
//   3. A minimum cut places the rest, so that the fewest bytes pass through casts. Ties go to fp32.
//   4. A weight, or an op that creates values, is born in 16 bits if all that read it want that.

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "onnx/graph/graph.h"
#include "onnx/plan/constraints.h"

namespace mezzo::onnx {

struct NodePlan {
  bool low = false;
  std::string_view reason;
  // For each input, whether it must have 16 bits; nothing if the node takes it as it is. A node
  // that is not low widens such an input again.
  std::vector<std::optional<bool>> reads;
};

struct Plan {
  Dtype dtype = Dtype::fp16;
  std::vector<NodePlan> nodes;
  std::vector<bool> low_values;  // Which fp32 values become 16-bit.
};

// Overrides the constraint on a node. Inputs and outputs cannot be pinned.
struct Pin {
  NodeId node = kNone;
  bool low = false;
  std::string_view reason;
};

Plan make_plan(const Graph& graph, const Constraints& constraints, std::span<const Pin> pins = {});

}  // namespace mezzo::onnx
