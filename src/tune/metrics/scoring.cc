#include "tune/metrics/scoring.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <format>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "onnx/plan/fp32_constraints.h"
#include "tune/data/inputs.h"
#include "tune/metrics/distance.h"

namespace mezzo::onnx {
namespace {

// By default a channel counts once it is this far off, and this much further than the whole.
constexpr double kRuined = 0.25;
constexpr double kFarWorse = 10;

struct BuiltIn {
  std::string_view name;
  double (*measure)(const Array&, const Array&);  // Null for `distance` itself.
  bool any_length = false;
};

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kBuiltIns = std::to_array<BuiltIn>({
    {"l2", nullptr},
    {"channel", [](const Array& a, const Array& b) { return channel_distance(a, b, 1e-3); }},
    {"cosine", cosine_distance},
    {"top1", top1_distance},
    {"kl", kl_divergence},
    {"spectral", spectral_distance, true},
});
// NOLINTEND(modernize-use-designated-initializers)

const BuiltIn& built_in(std::string_view name) {
  const auto* found = std::ranges::find(kBuiltIns, name, &BuiltIn::name);
  if (found != kBuiltIns.end()) return *found;
  std::vector<std::string> names;
  names.reserve(kBuiltIns.size());
  for (const BuiltIn& metric : kBuiltIns) names.emplace_back(metric.name);
  throw InputError(std::format(R"(unknown metric "{}"; {})", name, suggest(name, names)));
}

double worst_of(const Arrays& expected, const Arrays& actual, const auto& measure) {
  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const bool floats = is_floating(expected[i].type) && is_floating(actual[i].type);
    worst = std::max(
        worst, floats ? measure(expected[i], actual[i]) : distance({expected[i]}, {actual[i]}));
  }
  return worst;
}

double measure(const BuiltIn& metric, const Arrays& expected, const Arrays& actual) {
  const double l2 = distance(expected, actual);
  const bool comparable = metric.any_length ? expected.size() == actual.size() : std::isfinite(l2);
  return metric.measure != nullptr && comparable ? worst_of(expected, actual, metric.measure) : l2;
}

// Looks closer only at an output that its L2 distance would pass.
OutputError by_default(const Arrays& expected, const Arrays& actual, bool holds_ids,
                       double tolerance) {
  const double l2 = distance(expected, actual);
  if (l2 == 0 || l2 > tolerance || !std::isfinite(l2)) return {.error = l2, .metric = "l2"};
  const double ids = worst_of(expected, actual, [&](const Array& a, const Array& b) {
    return changed_ids(a, b, holds_ids);
  });
  if (ids > l2) return {.error = ids, .metric = "ids"};
  const double channel = worst_of(expected, actual, [](const Array& a, const Array& b) {
    return channel_distance(a, b, 1e-2);
  });
  if (channel > std::max(kRuined, kFarWorse * l2)) return {.error = channel, .metric = "channel"};
  return {.error = l2, .metric = "l2"};
}

// For each value, whether it may hold numbers that are whole for a reason: they were rounded, or
// come from integers, a table or the caller, and have only been moved since.
std::vector<bool> find_ids(const Graph& graph) {
  std::vector<bool> ids(graph.values.size());
  const auto has_ids = [&](const Operand& input) {
    return input.value != kNone && is_floating(graph.values[input.value].type) && ids[input.value];
  };
  for (const Node& node : graph.nodes) {
    const bool casts = is_any_of(node, "Cast");
    const bool source = node.role == Role::weight || node.role == Role::input ||
                        in_families(node, "round") ||
                        (casts && is_integral(input_of(graph, node, 0)->type));
    const bool passes = (casts || moves_values(node)) && std::ranges::any_of(node.inputs, has_ids);
    for (const Operand& output : node.outputs) {
      if (output.value != kNone) ids[output.value] = source || passes;
    }
  }
  return ids;
}

Outputs only(const Outputs& outputs, const std::vector<std::string>& names) {
  Outputs some;
  for (const std::string& name : names) some.emplace(name, outputs.at(name));
  return some;
}

bool names_output(const Metric& metric, const std::string& output) {
  return metric.outputs == output ||
         (is_glob(metric.outputs) && glob_matches(metric.outputs, output));
}

}  // namespace

Metric parse_metric(std::string_view text) {
  const std::size_t equals = text.rfind('=');
  const std::string_view rest = text.substr(equals + 1);
  const std::size_t colon = rest.find(':');
  Metric metric = {.name = lowercase(trim(rest.substr(0, colon)))};
  if (equals != std::string_view::npos) metric.outputs = trim(text.substr(0, equals));
  if (colon != std::string_view::npos) {
    const std::string digits(trim(rest.substr(colon + 1)));
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, metric.tolerance.emplace());
    if (error != std::errc() || stop != end) {
      throw InputError(std::format(
          R"(a metric is [OUTPUT=]NAME[:TOLERANCE], such as logits=kl:1e-3, but got "{}")", text));
    }
  }
  require_valid({&metric, 1}, std::nullopt);
  return metric;
}

void require_valid(std::span<const Metric> metrics, std::optional<double> tolerance) {
  if (tolerance && (std::isnan(*tolerance) || *tolerance < 0)) {
    throw InputError(
        std::format("the tolerance is {}; give a relative error such as 0.01", *tolerance));
  }
  for (const Metric& metric : metrics) {
    if (!metric.function) built_in(metric.name);
    require_valid({}, metric.tolerance);
  }
}

double excess_of(const OutputError& output, std::optional<double> tolerance) {
  const double limit = output.tolerance.value_or(tolerance.value_or(1));
  if (output.error < limit) return output.error / limit;
  if (output.error == limit) return limit > 0 ? 1 : 0;
  return std::max(output.error / std::max(limit, 1e-12), std::nextafter(1.0, 2.0));
}

Scoring::Scoring(const Graph& graph, std::span<const Metric> metrics,
                 std::optional<double> tolerance)
    : tolerance_(tolerance.value_or(kDefaultTolerance)) {
  const std::vector<std::string> all = outputs_of(graph);
  const auto is_named = [&](const std::string& output) {
    return std::ranges::any_of(metrics, [&](const Metric& m) { return names_output(m, output); });
  };
  for (const Metric& metric : metrics) {
    std::vector<std::string> outputs = all;
    std::erase_if(outputs, [&](const std::string& output) {
      return metric.outputs.empty() ? is_named(output) : !names_output(metric, output);
    });
    if (outputs.empty() && !metric.outputs.empty()) {
      throw InputError(std::format(R"(a metric is for "{}", which is no output of the model; {})",
                                   metric.outputs, suggest(metric.outputs, all)));
    }
    if (metric.function) {
      checks_.push_back({.metric = metric, .outputs = outputs});
      continue;
    }
    for (const std::string& output : outputs)
      checks_.push_back({.metric = metric, .outputs = {output}});
  }
  if (std::ranges::any_of(metrics, &std::string::empty, &Metric::outputs)) return;
  const std::vector<bool> ids = find_ids(graph);
  for (const Node& node : graph.nodes) {
    if (node.role != Role::output || is_named(name_of(graph, node))) continue;
    checks_.push_back({.outputs = {name_of(graph, node)}, .holds_ids = ids[node.inputs[0].value]});
  }
}

std::vector<OutputError> Scoring::score(const Outputs& expected, const Outputs& actual) const {
  std::vector<OutputError> errors;
  for (const auto& [metric, outputs, holds_ids] : checks_) {
    OutputError error = {.metric = metric.name.empty() ? "custom" : metric.name};
    if (metric.function) {
      error.error = metric.function(only(expected, outputs), only(actual, outputs));
    } else if (metric.name.empty()) {
      error = by_default(expected.at(outputs[0]), actual.at(outputs[0]), holds_ids, tolerance_);
    } else {
      error.error = measure(built_in(metric.name), expected.at(outputs[0]), actual.at(outputs[0]));
    }
    if (std::isnan(error.error)) error.error = HUGE_VAL;
    const std::string pattern = metric.outputs.empty() ? "*" : metric.outputs;
    error.name = outputs.size() == 1 ? outputs[0] : pattern;
    error.tolerance = metric.tolerance;
    errors.push_back(std::move(error));
  }
  return errors;
}

}  // namespace mezzo::onnx
