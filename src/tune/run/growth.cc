#include "tune/run/growth.h"

#include <algorithm>
#include <utility>

namespace mezzo::onnx {
namespace {

// Sketches differ by chance. A squared error that grows by less than this factor has not grown.
constexpr double kNoise = 1.15;

// Beside a mask of this size, the error of the other numbers does not show.
constexpr double kMask = 1e9;

std::optional<double> error_of(const Observation* expected, const Observation* seen) {
  if (expected == nullptr || seen == nullptr || expected->extent.lowest <= -kMask) return {};
  return seen->sketch.distance_from(expected->sketch);
}

// A mean near zero has a large relative error, which does no harm unless a reader shows it too.
double lasting(const Graph& graph, ValueId value, const std::vector<ValueError>& errors) {
  const double own = errors[value].error.value_or(0);
  double next = graph.values[value].consumers.empty() ? own : 0;
  for (const NodeId consumer : graph.values[value].consumers) {
    const auto& outputs = graph.nodes[consumer].outputs;
    const bool known = !outputs.empty() && outputs[0].value != kNone;
    next = std::max(next, known ? errors[outputs[0].value].error.value_or(own) : own);
  }
  return std::min(own, next);
}

}  // namespace

std::vector<ValueError> errors_along(const Graph& graph, const Observations& reference,
                                     const Observations& converted) {
  std::vector<ValueError> errors(graph.values.size());
  for (std::size_t id = 0; id < errors.size(); ++id) {
    errors[id].error = error_of(reference.find(graph.values[id]), converted.find(graph.values[id]));
  }
  // A value without an error of its own, as from a cast that only one model has, passes one on.
  std::vector<double> carried(errors.size());
  for (const Node& node : graph.nodes) {
    double before = 0;
    for (const Operand& input : node.inputs) {
      if (input.value != kNone && !in_families(node, "query"))
        before = std::max(before, carried[input.value]);
    }
    for (const Operand& output : node.outputs) {
      if (output.value == kNone) continue;
      carried[output.value] = errors[output.value].error.value_or(before);
      const double after = lasting(graph, output.value, errors);
      errors[output.value].growth = std::max(0.0, (after * after) - (kNoise * before * before));
    }
  }
  return errors;
}

void pass_blame_back(const Graph& graph, const std::function<bool(ValueId)>& can_blame,
                     std::vector<ValueError>& errors) {
  std::vector<ValueId> culprits(errors.size(), kNone);
  const auto error_at = [&](ValueId id) { return id == kNone ? -1 : errors[id].error.value_or(0); };
  for (const Node& node : graph.nodes) {
    ValueId earlier = kNone;
    for (const Operand& input : node.inputs) {
      if (input.value != kNone && error_at(culprits[input.value]) > error_at(earlier))
        earlier = culprits[input.value];
    }
    for (const Operand& output : node.outputs) {
      if (output.value == kNone) continue;
      const ValueId culprit = culprits[output.value] =
          can_blame(output.value) ? output.value : earlier;
      const double growth = std::exchange(errors[output.value].growth, 0);
      if (culprit != kNone) errors[culprit].growth += growth;
    }
  }
}

}  // namespace mezzo::onnx
