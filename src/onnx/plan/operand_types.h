#pragma once

// What an op's schema allows to have 16 bits.

#include <optional>

#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"
#include "onnx/plan/constraints.h"

namespace mezzo::onnx {

// Sets the type of each fp32 operand, to fp32 where it can have no other. Returns whether the
// node's data can have `dtype` under `schema`, which may be null.
bool type_operands(const Graph& graph, const Node& node, const proto::OpSchema* schema, Dtype dtype,
                   NodeConstraint& constraint);

// The first opset after the model's in which the node's data can have `dtype`.
std::optional<int> opset_that_allows(const Graph& graph, const Node& node, int opset, Dtype dtype);

// The first opset in which a Cast can be spelled to and from `dtype`.
int first_opset_with_casts(Dtype dtype);

}  // namespace mezzo::onnx
