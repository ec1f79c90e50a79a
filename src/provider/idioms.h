#pragma once

// Ops that older opsets spell as several nodes. As one node, each is one pass over memory.

#include <string_view>

#include "provider/graph.h"

namespace mezzo::provider {

// Over the last axis, with an "epsilon": a layer norm and an RMS norm, without scale or bias.
inline constexpr std::string_view kStandardize = "spelled-out layer norm";
inline constexpr std::string_view kRescale = "spelled-out RMS norm";
// Over all axes from "axis" on, which ONNX's version converter spells with a Flatten and a Reshape.
inline constexpr std::string_view kFlatSoftmax = "flattened Softmax";

// A region keeps an idiom whole, so it is found again there.
void join_idioms(Graph& graph);

}  // namespace mezzo::provider
