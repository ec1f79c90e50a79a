#pragma once

// What is fixed about each node before the cut is placed: the policy, the schemas, the target and
// the fp32 constraints, brought down to one required type and one reason.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/onnx.h"
#include "onnx/graph/graph.h"
#include "onnx/plan/fp32_constraints.h"
#include "onnx/plan/fusions.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {

enum class RequiredType : std::uint8_t { either, low, fp32 };

// Which type an operand has.
enum class OperandType : std::uint8_t {
  none,  // It is not fp32 to begin with.
  node,  // The node's.
  fp32,
  low,
  any,     // An input that the node takes as it comes.
  stored,  // A weight that the node widens, if its other readers let it have 16 bits.
};

struct NodeConstraint {
  RequiredType required = RequiredType::either;
  std::string_view reason;  // Lives as long as the policy.
  std::vector<OperandType> inputs;
  std::vector<OperandType> outputs;
  bool creates = false;  // It reads no floating data, so its result can be born in either type.
  bool widens = false;   // When low, it computes in fp32 on inputs that were rounded.
  int parts = 1;         // When low, its sum is cut into so many.
};

struct Constraints {
  Dtype dtype = Dtype::fp16;
  Target target = Target::generic;
  std::vector<NodeConstraint> nodes;
  std::vector<SameTypeGroup> groups;
  Extents extents;
  int wanted_opset = 0;  // If a later opset would let more of the `low` nodes have 16 bits.
  std::vector<std::string> warnings;
};

// Makes the node compute in fp32, in the cheapest way that the target has.
void sum_in_fp32(const Graph& graph, const Node& node, Target target, std::string_view reason,
                 NodeConstraint& constraint);

// Throws InputError for a banned op, a glob in `low_io` that matches nothing, and an unknown op if
// the policy says so.
Constraints find_constraints(const Model& model, const Graph& graph, const ConvertOptions& options);

}  // namespace mezzo::onnx
