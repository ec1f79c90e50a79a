#pragma once

// Applies the user's metrics to a model's outputs.

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "mezzo/onnx_metric.h"
#include "mezzo/onnx_report.h"
#include "onnx/graph/graph.h"

namespace mezzo::onnx {

inline constexpr double kDefaultTolerance = 1e-2;

// "[OUTPUT=]NAME[:TOLERANCE]". Throws InputError.
Metric parse_metric(std::string_view text);

// Throws InputError for an unknown name, and for a tolerance that is negative or NaN.
void require_valid(std::span<const Metric> metrics, std::optional<double> tolerance);

// The error as a multiple of its tolerance. Without a tolerance, the error itself.
double excess_of(const OutputError& output, std::optional<double> tolerance);

class Scoring {
 public:
  // `graph` is the original's. Throws InputError for a metric that names none of its outputs.
  Scoring(const Graph& graph, std::span<const Metric> metrics, std::optional<double> tolerance);

  // One for each output and metric, always in the same order. Each has its metric's own tolerance.
  [[nodiscard]] std::vector<OutputError> score(const Outputs& expected,
                                               const Outputs& actual) const;

 private:
  struct Check {
    Metric metric;  // Without a name or a function, the default.
    std::vector<std::string> outputs;
    bool holds_ids = false;
  };

  double tolerance_;
  std::vector<Check> checks_;
};

}  // namespace mezzo::onnx
