#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "onnx/graph/graph.h"
#include "provider/contract.h"

namespace mezzo::onnx {

// Whether any tensor is bf16, in a graph or a function. The model need not be valid.
bool has_bf16(const Model& model);

// What mezzo's provider can run. provider/contract.h explains both.
struct ProviderAbilities {
  bool (*computes)(const Signature& signature);
  bool several_graphs;
  bool has_weights_in_a_file = false;  // As external data, which `session` makes of them all.
};

Signature signature_of(const Graph& graph, const Node& node);

// For each node, whether it follows from constants alone. The runtime folds those, in fp32.
std::vector<bool> find_constant_nodes(const Graph& graph);

// The path of a node's graph, and its name.
using NodeName = std::pair<std::string, std::string>;

// Restores to fp32 each bf16 node that neither mezzo's provider nor the CPU provider runs, with
// casts where it meets the others. Inputs and outputs keep their types. Returns those nodes.
std::set<NodeName> fit_to_provider(Model& model, const ProviderAbilities& provider);

}  // namespace mezzo::onnx
