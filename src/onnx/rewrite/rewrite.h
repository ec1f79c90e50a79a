#pragma once

#include <cstdint>

#include "onnx/graph/graph.h"
#include "onnx/plan/plan.h"

namespace mezzo::onnx {

// Gives the model the types of the plan, and returns how many casts that took. A value keeps its
// name, and its one cast is named after it, as "x_fp16". For a graph's output it is the other way
// round. Afterwards `graph` still tells the names and the nodes, but no longer the edges.
std::int64_t rewrite(Model& model, const Graph& graph, const Plan& plan);

}  // namespace mezzo::onnx
