#pragma once

// Which nodes the provider takes, and in which regions.
//   1. It must take the bf16 nodes that it can compute, since the CPU provider cannot.
//   2. It takes an fp32 product whose operands bf16 holds exactly, which gives the same sums.
//   3. It takes any other node that it can compute if it reads a taken node, or if only taken nodes
//      read it. So an fp32 norm or arithmetic on shapes between two products splits nothing.
//   4. A region ends where a node of another provider needs its results. Each node waits for the
//      last region that is in time, so that few tensors pass between regions.
//   5. A region with no node of the first two kinds is left to the CPU provider.

#include <cstddef>
#include <vector>

#include "provider/graph.h"

namespace mezzo::provider {

// The first of those.
bool must_take(const Graph& graph, const Node& node);

std::vector<std::vector<std::size_t>> find_regions(const Graph& graph);

}  // namespace mezzo::provider
