// Errors here are multiples of their tolerances, so a plan passes at 1.

#include "tune/search/tuning.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/formats.h"
#include "onnx/io/elements.h"
#include "onnx/plan/sizes.h"
#include "onnx/rewrite/rewrite.h"
#include "tune/run/growth.h"
#include "tune/search/search.h"

namespace mezzo::onnx {
namespace {

using Clock = std::chrono::steady_clock;

// Other inputs than the samples will reach further.
constexpr double kHeadroom = 2;

// Sums in 16 bits err by chance, so other inputs fare worse than those that a search has fitted.
// This is the share of the room above the floor that it uses for them.
constexpr double kAimOfSums = 0.7;

constexpr std::string_view kMoved = "the search moved it to meet the tolerance";

struct Errors {
  double worst = 0;
  double typical = 0;
};

struct OutOfTime : std::exception {};

class Tuner {
 public:
  Tuner(const Model& model, const Graph& graph, const Constraints& constraints, Judge& judge,
        std::optional<Deadline> deadline)
      : model_(model),
        graph_(graph),
        constraints_(constraints),
        judge_(judge),
        deadline_(deadline),
        widens_weights_(traits_of(constraints.target).widening == Widening::weights) {
    const Graph observed = judge.reference().with_shapes(graph);
    const std::vector<double> elements = estimate_elements(observed);
    for (const Node& node : observed.nodes)
      work_.push_back(estimate_work(observed, node, elements));
  }

  Tuned run(Pins pins) && {
    pin_too_high(pins);
    best_ = evaluate(pins, make_plan(graph_, constraints_, pins));
    if (!judge_.tolerance() || best_.verdict.excess <= 1) return std::move(best_);
    judge_.set_best_error(best_.verdict.verification.error);
    try {
      pin_too_low(pins);
      if (propose(pins, true).worst > 1) search_from(std::move(pins));
    } catch (const OutOfTime&) {
      best_.out_of_time = true;
    }
    return std::move(best_);
  }

 private:
  // Pins that would change nothing are left out, since they would fill a saved policy.
  void pin(Pins& pins, NodeId id, const Pin& pin) const {
    if (pin_matters(graph_.nodes[id], constraints_.nodes[id], pin.type)) add_pin(pins, id, pin);
  }

  [[nodiscard]] std::optional<double> largest_seen(const Value* value) const {
    const Observation* seen = value == nullptr ? nullptr : judge_.reference().find(*value);
    if (seen == nullptr || value->type != element::kFloat) return std::nullopt;
    return largest_magnitude(seen->extent);
  }

  void pin_where(Pins& pins, const auto& out_of_range, std::string_view reason) const {
    const Pin wide = {.type = widens_weights_ ? NodeType::fp32_sums : NodeType::fp32,
                      .reason = reason};
    for (const Value& value : graph_.values) {
      if (!out_of_range(largest_seen(&value).value_or(0))) continue;
      pin(pins, value.producer, wide);
      for (const NodeId consumer : value.consumers) pin(pins, consumer, wide);
    }
  }

  void pin_too_high(Pins& pins) const {
    constexpr std::string_view kReason = "the data takes its values too high for 16 bits";
    const double largest = largest_finite(constraints_.dtype) / kHeadroom;
    pin_where(pins, [&](double seen) { return seen > largest; }, kReason);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      const double limit = largest_input(constraints_.target, node, constraints_.dtype);
      if (std::isfinite(limit) && largest_seen(input_of(graph_, node, 0)) > limit / kHeadroom)
        pin(pins, id, {.reason = kReason});
    }
  }

  void pin_too_low(Pins& pins) const {
    const double least = smallest_normal(constraints_.dtype);
    pin_where(
        pins, [&](double seen) { return seen > 0 && seen < least; },
        "the data takes its values too low for 16 bits");
  }

  // What a pin could still take from the node.
  [[nodiscard]] NodeType type_of(const Plan& plan, NodeId id) const {
    const NodePlan& node = plan.nodes[id];
    if (graph_.nodes[id].proto == nullptr || constraints_.nodes[id].creates ||
        std::ranges::count(node.reads, std::optional(true)) == 0) {
      return NodeType::fp32;
    }
    return node.low || !widens_weights_ ? NodeType::low : NodeType::fp32_sums;
  }

  [[nodiscard]] std::vector<NodeType> types_of(const Plan& plan) const {
    std::vector<NodeType> types(graph_.nodes.size());
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) types[id] = type_of(plan, id);
    return types;
  }

  // In products, then in the rest, and then in the nodes that have only their weights in 16 bits.
  [[nodiscard]] std::array<double, 3> low_work(const Plan& plan) const {
    std::array<double, 3> work = {};
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const NodeType type = type_of(plan, id);
      const std::size_t kind = is_product(graph_.nodes[id]) ? 0 : 1;
      if (type != NodeType::fp32)
        work.at(type == NodeType::low ? kind : 2) += std::max(1.0, work_[id]);
    }
    return work;
  }

  Tuned evaluate(Pins pins, Plan plan) {
    const auto start = Clock::now();
    Model copy(model_);
    rewrite(copy, index(copy), plan);
    Tuned tuned = {
        .pins = std::move(pins), .plan = std::move(plan), .verdict = judge_.judge(std::move(copy))};
    errors_[types_of(tuned.plan)] = {.worst = tuned.verdict.excess,
                                     .typical = tuned.verdict.typical_excess};
    suspects_ = suspects(tuned.verdict);
    run_time_ = Clock::now() - start;
    return tuned;
  }

  [[nodiscard]] int runs_left() const {
    const auto runs = static_cast<double>(kMostRuns - judge_.runs());
    return static_cast<int>(deadline_ ? std::min(runs, (*deadline_ - Clock::now()) / run_time_)
                                      : runs);
  }

  // Giving up on every node meets any tolerance. That counts only where ranges demand it.
  Errors propose(const Pins& pins, bool may_be_fp32 = false) {
    Plan plan = make_plan(graph_, constraints_, pins);
    const std::vector<NodeType> types = types_of(plan);
    if (const auto known = errors_.find(types); known != errors_.end()) return known->second;
    if (!may_be_fp32 && low_work(plan) == std::array<double, 3>{}) return {};
    if (deadline_ && Clock::now() + run_time_ > *deadline_) throw OutOfTime();
    Tuned tuned = evaluate(pins, std::move(plan));
    const double error = tuned.verdict.excess;
    const double best = best_.verdict.excess;
    if (best > aim_ ? error < best : error <= aim_ && low_work(tuned.plan) > low_work(best_.plan)) {
      best_ = std::move(tuned);
      judge_.set_best_error(best_.verdict.verification.error);
    }
    return errors_.at(types);
  }

  // The last products before each place where the error grows by much. A product that cancels
  // magnifies the rounding of the one before it, so that one counts too.
  [[nodiscard]] std::vector<bool> suspects(const Verdict& verdict) const {
    const auto errors = errors_along(graph_, judge_.reference(), verdict.observations);
    const double much = std::pow(judge_.tolerance().value_or(0), 2) / 4;
    const auto jumps = [&](const Operand& output) {
      return output.value != kNone && errors[output.value].growth > much;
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

  // The nodes that moving to `type` would change. A look-up has no sum to widen.
  [[nodiscard]] std::vector<NodeId> movable(const Pins& pins, NodeType type) const {
    const Plan plan = make_plan(graph_, constraints_, pins);
    std::vector<NodeId> nodes;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const bool looks_up = is_any_of(graph_.nodes[id], "Gather") &&
                            constraints_.nodes[id].required == RequiredType::low;
      if (type_of(plan, id) < type && (type == NodeType::fp32 || !looks_up)) nodes.push_back(id);
    }
    return nodes;
  }

  // A target that widens weights gives up 16-bit arithmetic first, and 16-bit weights only if that
  // is not enough.
  void search_from(Pins pins) {
    if (!widens_weights_) {
      move_until_met(pins, NodeType::fp32, 0);
      return;
    }
    Pins all_wide = pins;
    for (const NodeId id : movable(pins, NodeType::fp32_sums))
      pin(all_wide, id, {.type = NodeType::fp32_sums, .reason = kMoved});
    const std::vector<bool> suspects = suspects_;
    if (const double floor = propose(all_wide).worst; floor < 1) {
      suspects_ = suspects;
      move_until_met(pins, NodeType::fp32_sums, floor);
      return;
    }
    move_until_met(all_wide, NodeType::fp32, 0);
    take_back_arithmetic(std::move(pins));
  }

  // Once the weights at fault are in fp32, the other nodes may not need their wide sums.
  void take_back_arithmetic(Pins pins) {
    const double floor = best_.verdict.excess;
    if (floor >= 1 || runs_left() <= 0) return;
    for (const auto& [id, found] : best_.pins) {
      if (found.type == NodeType::fp32) add_pin(pins, id, found);
    }
    if (propose(pins).worst > 1) move_until_met(pins, NodeType::fp32_sums, floor);
  }

  [[nodiscard]] bool has_narrow_products() const {
    return std::ranges::any_of(graph_.nodes, [&](const Node& node) {
      return is_product(node) && narrow_sum_of(constraints_.target, node, constraints_.dtype);
    });
  }

  // `floor` is the error that remains when all have moved.
  void move_until_met(const Pins& base, NodeType type, double floor) {
    const std::vector<NodeId> nodes = movable(base, type);
    std::vector<Unit> units;
    units.reserve(nodes.size());
    for (const NodeId id : nodes)
      units.push_back({.work = work_[id], .product = is_product(graph_.nodes[id])});
    // A measurement pins every unit. A proposal leaves those that are not moved to the cut.
    const auto try_with = [&](const std::vector<bool>& low, bool exactly) {
      const Pin kept = {.type = NodeType::low, .reason = "the search found it harmless"};
      Pins pins = base;
      for (std::size_t i = 0; i < nodes.size(); ++i) {
        if (!low[i] || exactly)
          pin(pins, nodes[i], low[i] ? kept : Pin{.type = type, .reason = kMoved});
      }
      return propose(pins);
    };
    const auto above_floor = [&](double error) {
      return std::sqrt(std::max(0.0, (error * error) - (floor * floor)) / (1 - (floor * floor)));
    };
    // The worst sample is too much a matter of chance to tell a region's share by.
    const Errors errors = propose(base);
    const double spread = std::isfinite(errors.worst) ? errors.worst / errors.typical : 1;
    const double aim = type == NodeType::fp32_sums && has_narrow_products() ? kAimOfSums : 1;
    aim_ = std::hypot(floor, aim * std::sqrt(1 - (floor * floor)));
    search(units, above_floor(errors.worst), aim, runs_left(),
           {.measure =
                [&](const auto& low) { return above_floor(spread * try_with(low, true).typical); },
            .propose = [&](const auto& low) { return above_floor(try_with(low, false).worst); },
            .suspects = [&](std::size_t unit) -> bool { return suspects_[nodes[unit]]; }});
    if (judge_.runs() < kMostRuns && runs_left() <= 0) throw OutOfTime();
  }

  const Model& model_;
  const Graph& graph_;
  const Constraints& constraints_;
  Judge& judge_;
  std::optional<Deadline> deadline_;
  bool widens_weights_;
  double aim_ = 1;  // The error below which less work in fp32 counts for more than less error.
  std::vector<double> work_;
  std::map<std::vector<NodeType>, Errors> errors_;
  std::vector<bool> suspects_;                // For each node, by the last run.
  std::chrono::duration<double> run_time_{};  // Of the last run.
  Tuned best_;
};

}  // namespace

Tuned tune(const Model& model, const Graph& graph, const Constraints& constraints, Pins pins,
           Judge& judge, std::optional<Deadline> deadline) {
  return Tuner(model, graph, constraints, judge, deadline).run(std::move(pins));
}

}  // namespace mezzo::onnx
