#include "onnx/plan/plan.h"

#include <algorithm>
#include <cmath>

#include "onnx/graph/union_find.h"
#include "onnx/plan/min_cut.h"
#include "onnx/plan/sizes.h"

namespace mezzo::onnx {
namespace {

// A choice is what the cut decides: one for each node, after those of the two sides.
constexpr std::int32_t kFp32 = 0;
constexpr std::int32_t kLow = 1;
constexpr std::int32_t choice_of(NodeId node) { return node + 2; }

// Parting a product from its bias costs 1, so that runtimes can fuse them where casts cost the
// same.
constexpr double kCostOfAnElement = 1024;
constexpr double kMostElements = 0x1p31;

std::int32_t choice_of(NodeId node, OperandType type) {
  if (type == OperandType::none || type == OperandType::any) return kNone;
  if (type == OperandType::node) return choice_of(node);
  return type == OperandType::fp32 ? kFp32 : kLow;
}

bool is_rounded(OperandType type) {
  return type == OperandType::low || type == OperandType::stored;
}

void apply(const Pin& pin, const Graph& graph, const Node& node, Target target,
           NodeConstraint& constraint) {
  if (pin.type == NodeType::fp32_sums) {
    sum_in_fp32(graph, node, target, pin.reason, constraint);
    return;
  }
  constraint.required = pin.type == NodeType::low ? RequiredType::low : RequiredType::fp32;
  constraint.reason = pin.reason;
  if (pin.type == NodeType::low) return;
  std::ranges::replace_if(constraint.inputs, is_rounded, OperandType::node);
  std::ranges::replace_if(constraint.outputs, is_rounded, OperandType::node);
}

class Planner {
 public:
  Planner(const Graph& graph, const Constraints& constraints)
      : graph_(graph),
        constraints_(constraints),
        ends_(graph.values.size()),
        same_(choice_of(static_cast<NodeId>(graph.nodes.size()))) {
    for_each_end(&Node::outputs, &NodeConstraint::outputs);
    for_each_end(&Node::inputs, &NodeConstraint::inputs);
  }

  Plan run() && {
    Plan plan = {.dtype = constraints_.dtype};
    plan.nodes.reserve(graph_.nodes.size());
    join_sides();
    low_ = min_cut(choice_of(static_cast<NodeId>(graph_.nodes.size())), nets(), kLow, kFp32);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (constraints_.nodes[id].creates && required_of(id) == RequiredType::either)
        settle_creator(id);
    }
    for (const auto& ends : ends_) plan.low_values.push_back(!ends.empty() && is_low(ends.front()));
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) fill(id, plan);
    return plan;
  }

 private:
  void for_each_end(std::vector<Operand> Node::* operands,
                    std::vector<OperandType> NodeConstraint::* types) {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (std::size_t i = 0; i < (constraints_.nodes[id].*types).size(); ++i) {
        const std::int32_t choice = choice_of(id, (constraints_.nodes[id].*types)[i]);
        if (choice != kNone) ends_[(graph_.nodes[id].*operands)[i].value].push_back(choice);
      }
    }
  }

  [[nodiscard]] RequiredType required_of(NodeId id) const {
    return constraints_.nodes[id].required;
  }

  bool is_low(std::int32_t choice) { return low_[same_.find(choice)]; }

  // A weight is placed by its readers, and the caller's word on an input or a result stands.
  [[nodiscard]] bool can_yield(ValueId value) const {
    const NodeId writer = graph_.values[value].producer;
    return !ends_[value].empty() && ends_[value].front() != kLow &&
           !constraints_.nodes[writer].creates &&
           (graph_.nodes[writer].role != Role::input || required_of(writer) != RequiredType::low);
  }

  void join_sides() {
    for (ValueId id = 0; id < std::ssize(ends_); ++id) {
      if (graph_.values[id].container == Container::tensor) continue;
      for (const std::int32_t end : ends_[id]) same_.join(ends_[id].front(), end);
    }
    for (const SameTypeGroup& group : constraints_.groups) {
      if (!traits_of(constraints_.target).fuses_norms || !can_yield(group.value)) continue;
      for (const NodeId node : group.nodes) same_.join(ends_[group.value].front(), choice_of(node));
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (required_of(id) == RequiredType::fp32) same_.join(choice_of(id), kFp32);
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (required_of(id) == RequiredType::low && same_.find(choice_of(id)) != kFp32)
        same_.join(choice_of(id), kLow);
    }
  }

  [[nodiscard]] bool is_biased(const Value& value) const {
    if (!is_product(graph_.nodes[value.producer]) || value.consumers.size() != 1) return false;
    const Node& add = graph_.nodes[value.consumers.front()];
    return is_any_of(add, "Add") && std::ranges::any_of(add.inputs, [&](const Operand& input) {
             const Value& bias = graph_.values[input.value];
             return graph_.nodes[bias.producer].role == Role::weight && bias.shape &&
                    !bias.shape->empty();
           });
  }

  void add_net(std::vector<Net>& nets, std::vector<std::int32_t> members, double elements,
               bool biased) {
    for (std::int32_t& member : members) member = same_.find(member);
    std::ranges::sort(members);
    members.erase(std::ranges::unique(members).begin(), members.end());
    // With members on both sides already, it costs the same whatever the others do.
    if (members.size() < 2 || (members[0] == kFp32 && members[1] == kLow)) return;
    const std::int64_t cost =
        std::llround(std::clamp(elements, 1.0, kMostElements) * kCostOfAnElement);
    nets.push_back({.members = std::move(members), .cost = cost + (biased ? 1 : 0)});
  }

  std::vector<Net> nets() {
    const std::vector<double> elements = estimate_elements(graph_);
    std::vector<Net> nets;
    for (ValueId id = 0; id < std::ssize(ends_); ++id) {
      const Value& value = graph_.values[id];
      add_net(nets, ends_[id], elements[id] * estimate_trips(graph_.graphs[value.graph]),
              is_biased(value));
    }
    for (const SameTypeGroup& group : constraints_.groups) {
      if (ends_[group.value].empty()) continue;
      for (const NodeId node : group.nodes)
        add_net(nets, {ends_[group.value].front(), choice_of(node)}, kMostElements, false);
    }
    return nets;
  }

  void settle_creator(NodeId id) {
    const Node& node = graph_.nodes[id];
    if (node.outputs.size() != 1 || node.outputs[0].value == kNone) return;
    const ValueId value = node.outputs[0].value;
    if (graph_.values[value].container != Container::tensor) return;
    const auto& ends = ends_[value];
    low_[choice_of(id)] =
        ends.size() > 1 &&
        std::ranges::all_of(std::span(ends).subspan(1), [&](auto end) { return is_low(end); });
  }

  void fill(NodeId id, Plan& plan) {
    const NodeConstraint& constraint = constraints_.nodes[id];
    const RequiredType required = constraint.required;
    NodePlan& node = plan.nodes.emplace_back(NodePlan{.reason = constraint.reason});
    const bool low = is_low(choice_of(id));
    node.low = low && !constraint.widens;
    node.reads.reserve(constraint.inputs.size());
    for (std::size_t i = 0; i < constraint.inputs.size(); ++i) {
      const std::int32_t choice = choice_of(id, constraint.inputs[i]);
      node.reads.push_back(choice == kNone ? std::nullopt : std::optional(is_low(choice)));
      if (constraint.inputs[i] == OperandType::stored)
        node.reads.back() = plan.low_values[graph_.nodes[id].inputs[i].value];
    }
    if (node.low) node.parts = constraint.parts;
    if (required == RequiredType::low && !low)
      node.reason = "it shares a sequence, or a norm that runtimes fuse, with a node in fp32";
    if (required != RequiredType::either) return;
    if (constraint.creates) {
      node.reason = low ? "all that read it have 16 bits" : "not all that read it have 16 bits";
    } else {
      node.reason =
          low ? "it follows its neighbours in 16 bits" : "16 bits would save no casts there";
    }
  }

  const Graph& graph_;
  const Constraints& constraints_;
  // For each fp32 value, the choice that writes it and then those that read it.
  std::vector<std::vector<std::int32_t>> ends_;
  UnionFind same_;
  std::vector<bool> low_;
};

}  // namespace

bool pin_matters(const Node& node, const NodeConstraint& constraint, NodeType type) {
  if (node.proto == nullptr || in_families(node, "query")) return false;
  if (type == NodeType::low) return constraint.required == RequiredType::either;
  return constraint.required != RequiredType::fp32 ||
         (type == NodeType::fp32 && (std::ranges::any_of(constraint.inputs, is_rounded) ||
                                     std::ranges::any_of(constraint.outputs, is_rounded)));
}

void add_pin(Pins& pins, NodeId node, const Pin& pin) {
  Pin& held = pins.try_emplace(node, pin).first->second;
  if (pin.type > held.type) held = pin;
}

Plan make_plan(const Graph& graph, const Constraints& constraints, const Pins& pins) {
  if (pins.empty()) return Planner(graph, constraints).run();
  Constraints pinned = constraints;
  for (const auto& [id, pin] : pins) {
    if (pin_matters(graph.nodes[id], pinned.nodes[id], pin.type))
      apply(pin, graph, graph.nodes[id], constraints.target, pinned.nodes[id]);
  }
  return Planner(graph, pinned).run();
}

}  // namespace mezzo::onnx
