#pragma once

#include "onnx/graph/graph.h"
#include "onnx/graph/names.h"

namespace mezzo::onnx {

// Replaces a product by `parts` products of slices of its factors, whose results are added in
// pairs. The node itself becomes the first of them. Runtimes slice a weight as they load the model.
// The model has to be sorted afterwards.
void split_sum(const Graph& graph, const Node& node, int parts, Names& names);

}  // namespace mezzo::onnx
