#pragma once

// Between the pins of a plan and a policy's [nodes].

#include <string>
#include <vector>

#include "mezzo/policy.h"
#include "onnx/plan/plan.h"

namespace mezzo::onnx {

// For each node, a name that no other has: its own after the path of its subgraph, as a report
// prints it. Empty for a node that cannot be pinned.
std::vector<std::string> distinct_names(const Graph& graph);

// Adds a warning if the policy names nodes that the graph lacks.
Pins pins_of(const Policy& policy, const Graph& graph, std::vector<std::string>& warnings);

Policy with_pins(const Policy& policy, const Graph& graph, const Pins& pins);

}  // namespace mezzo::onnx
