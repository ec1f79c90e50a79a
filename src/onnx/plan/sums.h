#pragma once

// Sums that a target adds up in fp16.
//
// Such a sum loses more with each term, stalls once it is 2,048 times a term, and can overflow
// although its mean fits. So a long sum of products is cut into parts that are added in pairs,
// which keeps its arithmetic in 16 bits. Any other long sum, and any sum of unknown length, is
// computed in fp32.

#include <cstdint>
#include <optional>

#include "onnx/graph/graph.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {

// How many terms go into one result, if the graph tells.
std::optional<std::int64_t> length_of_sum(const Graph& graph, const Node& node);

// Into how many parts the sum has to be cut: 1 if it is safe as it is, and nothing if only fp32 is.
std::optional<int> parts_for_safety(const Graph& graph, const Node& node,
                                    const Summation& summation, int opset);

// Whether a Softmax is one of the early kind, which sums over all axes from its own on.
bool spans_later_axes(const Node& softmax);

// The axes of a product's two factors along which it sums.
struct SumAxes {
  std::int64_t left = 0;
  std::int64_t right = 0;
  std::int64_t size = 0;
};

// Nothing if the product cannot be cut along them.
std::optional<SumAxes> axes_of_sum(const Graph& graph, const Node& node);

}  // namespace mezzo::onnx
