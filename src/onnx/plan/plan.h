#pragma once

// Decides each node's type. Nothing is changed until the plan is whole.
//   1. Nodes that share a sequence or an optional become one, since no Cast takes those.
//      So do those of a SameTypeGroup, or else parting them costs more than any cast.
//   2. Each node that requires a type joins its side. Where both meet in a sequence, fp32 wins.
//   3. A minimum cut places the rest, so that the fewest bytes pass through casts. Ties go to fp32.
//   4. A weight, or an op that creates values, is born in 16 bits if all that read it want that.

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "core/policy_changes.h"
#include "onnx/graph/graph.h"
#include "onnx/plan/constraints.h"

namespace mezzo::onnx {

struct NodePlan {
  bool low = false;
  std::string_view reason;
  // For each input, whether it must have 16 bits; nothing if the node takes it as it is. A node
  // that is not low widens such an input again.
  std::vector<std::optional<bool>> reads;
  int parts = 1;  // Into how many its sum is cut.
};

struct Plan {
  Dtype dtype = Dtype::fp16;
  std::vector<NodePlan> nodes;
  std::vector<bool> low_values;  // Which fp32 values become 16-bit.
};

// Overrides the constraint on a node, but never gives 16 bits to one that requires fp32.
struct Pin {
  NodeType type = NodeType::fp32;
  std::string_view reason;
};

// Inputs, outputs and initializers cannot be pinned.
using Pins = std::map<NodeId, Pin>;

// False if such a pin would change nothing.
bool pin_matters(const Node& node, const NodeConstraint& constraint, NodeType type);

// Of two pins on a node the wider counts, or else the first.
void add_pin(Pins& pins, NodeId node, const Pin& pin);

Plan make_plan(const Graph& graph, const Constraints& constraints, const Pins& pins = {});

}  // namespace mezzo::onnx
