#include "tune/run/judge.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "core/text.h"
#include "onnx/io/elements.h"
#include "onnx/io/weights.h"
#include "onnx/rewrite/emulate.h"
#include "tune/data/feeds.h"
#include "tune/data/inputs.h"
#include "tune/run/distance.h"
#include "tune/run/runtime.h"
#include "tune/run/session.h"

namespace mezzo::onnx {
namespace {

// The error of each tensor is measured on the first few samples, which is most of a probe's time.
constexpr std::size_t kSketchedSamples = 8;

// The node that writes an output in 16 bits leaves the output's name to a cast.
const Observation* counterpart(const Observations& reference, const Graph& graph,
                               const Value& value) {
  if (const Observation* same = reference.find(value)) return same;
  for (const NodeId consumer : value.consumers) {
    const Node& node = graph.nodes[consumer];
    if (is_any_of(node, "Cast")) return reference.find(graph.values[node.outputs[0].value]);
  }
  return nullptr;
}

// A division by a number that has underflowed counts too.
bool breaks(const ProbePoint& point, const Observation& seen, const Observation* reference) {
  return overflows(seen.extent, point.dtype) ||
         (reference != nullptr && seen.extent.not_finite > reference->extent.not_finite);
}

template <class Work>
auto in_runtime(std::string_view action, const Model& model, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(
        std::format("ONNX Runtime cannot {} {}: {}", action, model.name, one_line(error.what())));
  }
}

}  // namespace

Judge::Judge(Model original, JudgeOptions options) : options_(std::move(options)) {
  const Graph graph = index(original);
  samples_ = options_.samples(inputs_of(graph));
  output_names_ = outputs_of(graph);
  load_runtime(options_.onnxruntime);
  const auto keep = [&](std::size_t, Outputs outputs) { expected_.push_back(std::move(outputs)); };
  reference_ = run(original, graph, keep).observations;
}

Verdict Judge::judge(Model converted) {
  const Graph graph = index(converted);
  require_same_interface(samples_.front(), output_names_, inputs_of(graph), outputs_of(graph),
                         converted.name);
  std::vector<OutputError> errors;
  errors.reserve(output_names_.size());
  for (const std::string& name : output_names_) errors.push_back({.name = name});
  double worst = 0;
  double squares = 0;
  Verdict verdict = run(converted, graph, [&](std::size_t sample, const Outputs& outputs) {
    double worst_here = 0;
    for (auto& [name, error] : errors) {
      const double here = distance(expected_[sample].at(name), outputs.at(name));
      error = std::max(error, here);
      worst_here = std::max(worst_here, here);
    }
    worst = std::max(worst, worst_here);
    squares += worst_here * worst_here;
  });
  verdict.typical_error = std::sqrt(squares / static_cast<double>(samples_.size()));
  verdict.verification.error = worst;
  verdict.verification.outputs = std::move(errors);
  return verdict;
}

bool Judge::has_nothing_to_compare() const {
  return std::ranges::all_of(expected_, [](const Outputs& outputs) {
    return std::ranges::none_of(outputs,
                                [](const auto& output) { return has_numbers(output.second); });
  });
}

Verdict Judge::run(Model& model, const Graph& graph, const Listener& listener) {
  const std::vector<Input> inputs = inputs_of(graph);
  const std::vector<std::string> names = outputs_of(graph);
  const std::vector<ProbePoint> points = emulate(model, graph);
  const auto session = in_runtime("load", model, [&] {
    return std::make_unique<Session>(model, points, options_.onnxruntime);
  });
  ++runs_;
  for (std::size_t i = 0; i < samples_.size(); ++i) {
    auto results = in_runtime(std::format("run sample {} through", i + 1), model, [&] {
      return session->run(samples_[i], inputs, i < kSketchedSamples);
    });
    Outputs outputs;
    for (std::size_t k = 0; k < names.size(); ++k) outputs[names[k]] = std::move(results.at(k));
    listener(i, std::move(outputs));
    if (!options_.progress) continue;
    options_.progress({.run = runs_,
                       .most_runs = options_.most_runs,
                       .sample = static_cast<std::int64_t>(i + 1),
                       .samples = std::ssize(samples_)});
  }
  Verdict verdict = {.verification = {.samples = std::ssize(samples_)}};
  for (std::size_t i = 0; i < points.size(); ++i) {
    Observation& seen = session->observations()[i];
    if (points[i].value == kNone && seen.visits == 0) {
      verdict.verification.branches_not_run.push_back(graph.graphs[points[i].graph].path);
    }
    if (points[i].value == kNone || seen.visits == 0) continue;
    const Value& value = graph.values[points[i].value];
    if (!verdict.verification.first_overflow &&
        breaks(points[i], seen, counterpart(reference_, graph, value))) {
      verdict.verification.first_overflow = name_of(graph, graph.nodes[value.producer]);
    }
    verdict.observations.add(value, std::move(seen));
  }
  return verdict;
}

}  // namespace mezzo::onnx
