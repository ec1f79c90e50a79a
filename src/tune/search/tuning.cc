#include "tune/search/tuning.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "core/formats.h"
#include "onnx/io/elements.h"
#include "onnx/plan/sizes.h"
#include "onnx/rewrite/rewrite.h"
#include "tune/run/growth.h"
#include "tune/search/search.h"

namespace mezzo::onnx {
namespace {

// Other inputs than the samples will reach further.
constexpr double kHeadroom = 2;

struct Errors {
  double worst = 0;
  double typical = 0;
};

Errors errors_of(const Verdict& verdict) {
  return {.worst = verdict.verification.error, .typical = verdict.typical_error};
}

class Tuner {
 public:
  Tuner(const Model& model, const Graph& graph, const Constraints& constraints, Judge& judge,
        double tolerance)
      : model_(model),
        graph_(graph),
        constraints_(constraints),
        judge_(judge),
        tolerance_(tolerance) {
    const std::vector<double> elements = estimate_elements(graph);
    for (const Node& node : graph.nodes) work_.push_back(estimate_work(graph, node, elements));
  }

  Tuned run() && {
    const double largest = largest_finite(constraints_.dtype) / kHeadroom;
    pin_where([&](double seen) { return seen > largest; },
              "the data takes its values too high for 16 bits");
    Tuned first = evaluate(make_plan(graph_, constraints_, pins_));
    if (first.verdict.verification.error <= tolerance_) return first;

    best_ = std::move(first);
    const double least = smallest_normal(constraints_.dtype);
    pin_where([&](double seen) { return seen > 0 && seen < least; },
              "the data takes its values too low for 16 bits");
    const Plan base = make_plan(graph_, constraints_, pins_);
    const Errors errors = propose(base, true);
    if (errors.worst > tolerance_) search_from(base, errors);
    return std::move(best_);
  }

 private:
  void pin_where(const auto& out_of_range, std::string_view reason) {
    for (const Value& value : graph_.values) {
      const Observation* seen = judge_.reference().find(value);
      if (value.type != element::kFloat || seen == nullptr ||
          !out_of_range(largest_magnitude(seen->extent)))
        continue;
      pins_.push_back({.node = value.producer, .reason = reason});
      for (const NodeId consumer : value.consumers)
        pins_.push_back({.node = consumer, .reason = reason});
    }
  }

  // Whether the node computes on 16-bit numbers, and a pin can change that.
  [[nodiscard]] bool is_unit(const Plan& plan, NodeId id) const {
    return graph_.nodes[id].proto != nullptr && !constraints_.nodes[id].creates &&
           std::ranges::count(plan.nodes[id].reads, std::optional(true)) > 0;
  }

  [[nodiscard]] std::vector<bool> types_of(const Plan& plan) const {
    std::vector<bool> types(graph_.nodes.size());
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) types[id] = is_unit(plan, id);
    return types;
  }

  // In products, and then in the rest.
  [[nodiscard]] std::pair<double, double> low_work(const Plan& plan) const {
    std::pair<double, double> work;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (is_unit(plan, id))
        (is_product(graph_.nodes[id]) ? work.first : work.second) += std::max(1.0, work_[id]);
    }
    return work;
  }

  Tuned evaluate(Plan plan) {
    Model copy(model_);
    rewrite(copy, index(copy), plan);
    Tuned tuned = {.plan = std::move(plan), .verdict = judge_.judge(std::move(copy))};
    errors_[types_of(tuned.plan)] = errors_of(tuned.verdict);
    suspects_ = suspects(tuned.verdict);
    return tuned;
  }

  // Giving up on every node meets any tolerance. That counts only where ranges demand it.
  Errors propose(Plan plan, bool may_be_fp32 = false) {
    if (const auto known = errors_.find(types_of(plan)); known != errors_.end())
      return known->second;
    if (!may_be_fp32 && low_work(plan) == std::pair(0.0, 0.0)) return {};
    Tuned tuned = evaluate(std::move(plan));
    const Errors errors = errors_of(tuned.verdict);
    const double error = errors.worst;
    const double best = best_.verdict.verification.error;
    if (best > tolerance_ ? error < best
                          : error <= tolerance_ && low_work(tuned.plan) > low_work(best_.plan)) {
      best_ = std::move(tuned);
    }
    return errors;
  }

  // The last products before each place where the error grows by much. A product that cancels
  // magnifies the rounding of the one before it, so that one counts too.
  [[nodiscard]] std::vector<bool> suspects(const Verdict& verdict) const {
    const auto errors = errors_along(graph_, judge_.reference(), verdict.observations);
    const auto jumps = [&](const Operand& output) {
      return output.value != kNone && errors[output.value].growth > tolerance_ * tolerance_ / 4;
    };
    std::vector<bool> suspect(graph_.nodes.size());
    for (auto id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      const Node& node = graph_.nodes[id];
      if (!std::ranges::any_of(node.outputs, jumps) && (!suspect[id] || is_product(node))) continue;
      suspect[id] = true;
      for (const Operand& input : node.inputs) {
        if (input.value == kNone || !errors[input.value].error) continue;
        suspect[graph_.values[input.value].producer] = true;
      }
    }
    return suspect;
  }

  void search_from(const Plan& base, const Errors& errors) {
    std::vector<NodeId> nodes;
    std::vector<Unit> units;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (!is_unit(base, id)) continue;
      nodes.push_back(id);
      units.push_back({.work = work_[id], .product = is_product(graph_.nodes[id])});
    }
    // A measurement pins every unit. A proposal leaves those that are not moved to the cut.
    const auto plan_for = [&](const std::vector<bool>& low, bool exactly) {
      std::vector<Pin> pins = pins_;
      for (std::size_t i = 0; i < nodes.size(); ++i) {
        if (low[i] && !exactly) continue;
        pins.push_back({.node = nodes[i],
                        .low = low[i],
                        .reason = low[i] ? "the search found it harmless"
                                         : "the search moved it to meet the tolerance"});
      }
      return make_plan(graph_, constraints_, pins);
    };
    // The worst sample is too much a matter of chance to tell a region's share by.
    const double spread = std::isfinite(errors.worst) ? errors.worst / errors.typical : 1;
    search(
        units, errors.worst, tolerance_, kMostRuns - static_cast<int>(judge_.runs()),
        {.measure = [&](const auto& low) { return spread * propose(plan_for(low, true)).typical; },
         .propose = [&](const auto& low) { return propose(plan_for(low, false)).worst; },
         .suspects = [&](std::size_t unit) -> bool { return suspects_[nodes[unit]]; }});
  }

  const Model& model_;
  const Graph& graph_;
  const Constraints& constraints_;
  Judge& judge_;
  double tolerance_;
  std::vector<double> work_;
  std::vector<Pin> pins_;
  std::map<std::vector<bool>, Errors> errors_;
  std::vector<bool> suspects_;  // For each node, by the last run.
  Tuned best_;
};

}  // namespace

Tuned tune(const Model& model, const Graph& graph, const Constraints& constraints, Judge& judge,
           std::optional<double> tolerance) {
  Tuned tuned = Tuner(model, graph, constraints, judge,
                      tolerance.value_or(std::numeric_limits<double>::infinity()))
                    .run();
  tuned.verdict.verification.tolerance = tolerance;
  return tuned;
}

}  // namespace mezzo::onnx
