#pragma once

// Where in a graph the error comes from.

#include <optional>
#include <vector>

#include "onnx/graph/graph.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

struct ValueError {
  std::optional<double> error;  // If both models have the value, and computed it as often.
  double growth = 0;            // Of the squared error, from its node's worst input.
};

// For each value of `graph`, which may be either model's.
std::vector<ValueError> errors_along(const Graph& graph, const Observations& reference,
                                     const Observations& converted);

}  // namespace mezzo::onnx
