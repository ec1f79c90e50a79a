#include "tune/growth.h"

#include <algorithm>

namespace mezzo::onnx {
namespace {

// Sketches differ by chance. A squared error that grows by less than this factor has not grown.
constexpr double kNoise = 1.15;

// A cast that only one of the models has passes its input's error on.
double error_before(const Graph& graph, const Node& node, const std::vector<ValueError>& errors) {
  double worst = 0;
  for (const Operand& input : node.inputs) {
    if (input.value == kNone) continue;
    ValueId value = input.value;
    const Node& producer = graph.nodes[graph.values[value].producer];
    if (!errors[value].error && is_any_of(producer, "Cast")) value = producer.inputs[0].value;
    worst = std::max(worst, errors[value].error.value_or(0));
  }
  return worst;
}

}  // namespace

std::vector<ValueError> errors_along(const Graph& graph, const Observations& reference,
                                     const Observations& converted) {
  std::vector<ValueError> errors(graph.values.size());
  for (std::size_t id = 0; id < errors.size(); ++id) {
    const Observation* expected = reference.find(graph.values[id]);
    const Observation* seen = converted.find(graph.values[id]);
    if (expected != nullptr && seen != nullptr)
      errors[id].error = seen->sketch.distance_from(expected->sketch);
  }
  for (std::size_t id = 0; id < errors.size(); ++id) {
    const double before = error_before(graph, graph.nodes[graph.values[id].producer], errors);
    const double after = errors[id].error.value_or(0);
    errors[id].growth = std::max(0.0, (after * after) - (kNoise * before * before));
  }
  return errors;
}

}  // namespace mezzo::onnx
