#pragma once

// Where in a graph the error comes from.

#include <functional>
#include <optional>
#include <vector>

#include "onnx/graph/graph.h"
#include "tune/run/observations.h"

namespace mezzo::onnx {

struct ValueError {
  std::optional<double> error;  // If both models have the value, and computed it as often.
  double growth = 0;            // Of the squared error, from its node's worst input.
};

// For each value of `graph`, which may be either model's.
std::vector<ValueError> errors_along(const Graph& graph, const Observations& reference,
                                     const Observations& converted);

// Moves the growth of each value that `can_blame` refuses to the nearest one before it that it
// takes, along the inputs with the most error.
void pass_blame_back(const Graph& graph, const std::function<bool(ValueId)>& can_blame,
                     std::vector<ValueError>& errors);

}  // namespace mezzo::onnx
