#pragma once

// What a target does with the nodes of a model that have 16 bits already.

#include <vector>

#include "onnx/rewrite/emulate.h"

namespace mezzo::onnx {

// All that it sums in 16 bits, whether or not that can be emulated.
std::vector<SumSite> find_narrow_sums(const Graph& graph, Target target);

// The activations whose formulas it computes in 16 bits. They are emulated in the same way.
std::vector<SumSite> find_narrow_formulas(const Graph& graph, Target target);

// Null if it runs them all.
const Node* first_without_kernel(const Graph& graph, Target target);

}  // namespace mezzo::onnx
