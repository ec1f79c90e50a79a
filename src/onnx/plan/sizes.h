#pragma once

// Estimates of size and cost, for weighing one cast or one node against another.

#include <vector>

#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// For each value. A size that the model leaves open is guessed.
std::vector<double> estimate_elements(const Graph& graph);

// In a product the multiplications, and in any other node the elements of its largest operand.
double estimate_work(const Graph& graph, const Node& node, const std::vector<double>& elements);

// How often the nodes of a graph are taken to run.
double estimate_trips(const Subgraph& graph);

}  // namespace mezzo::onnx
