#pragma once

// Which nodes the provider takes, and in which regions.
//   1. It must take the bf16 nodes that it can compute, since the CPU provider cannot.
//   2. It takes an fp32 product whose operands bf16 holds exactly, which gives the same sums.
//   3. It takes what leads up to those through casts, views, norms and elementwise ops in fp32, and
//      the casts after them. So an fp32 softmax or norm between two products splits nothing.
//   4. A region ends where a node of another provider needs its results. Nodes that no product or
//      norm could fuse wait for the last region that is in time.

#include <cstddef>
#include <vector>

#include "provider/graph.h"

namespace mezzo::provider {

// The first of those.
bool must_take(const Graph& graph, const Node& node);

std::vector<std::vector<std::size_t>> find_regions(const Graph& graph);

}  // namespace mezzo::provider
