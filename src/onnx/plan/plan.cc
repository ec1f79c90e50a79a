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
  return type == OperandType::low ? kLow : kFp32;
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

  Plan run(std::span<const Pin> pins) && {
    Plan plan = {.dtype = constraints_.dtype};
    std::vector<RequiredType> required_types;
    plan.nodes.reserve(graph_.nodes.size());
    for (const NodeConstraint& constraint : constraints_.nodes) {
      required_types.push_back(constraint.required);
      plan.nodes.push_back({.reason = constraint.reason});
    }
    for (const Pin& pin : pins) {
      if (required_types[pin.node] == RequiredType::fp32 || graph_.nodes[pin.node].proto == nullptr)
        continue;
      required_types[pin.node] = pin.low ? RequiredType::low : RequiredType::fp32;
      plan.nodes[pin.node].reason = pin.reason;
    }
    join_sides(required_types);
    low_ = min_cut(choice_of(static_cast<NodeId>(required_types.size())), nets(), kLow, kFp32);
    for (NodeId id = 0; id < std::ssize(required_types); ++id) {
      if (constraints_.nodes[id].creates && required_types[id] == RequiredType::either)
        settle_creator(id);
    }
    for (NodeId id = 0; id < std::ssize(required_types); ++id)
      fill(id, required_types[id], plan.nodes[id]);
    for (const auto& ends : ends_) plan.low_values.push_back(!ends.empty() && is_low(ends.front()));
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

  bool is_low(std::int32_t choice) { return low_[same_.find(choice)]; }

  // A weight is placed by its readers, and the caller's word on an input or a result stands.
  [[nodiscard]] bool can_yield(ValueId value,
                               const std::vector<RequiredType>& required_types) const {
    const NodeId writer = graph_.values[value].producer;
    return !ends_[value].empty() && ends_[value].front() != kLow &&
           !constraints_.nodes[writer].creates &&
           (graph_.nodes[writer].role != Role::input ||
            required_types[writer] != RequiredType::low);
  }

  void join_sides(const std::vector<RequiredType>& required_types) {
    for (ValueId id = 0; id < std::ssize(ends_); ++id) {
      if (graph_.values[id].container == Container::tensor) continue;
      for (const std::int32_t end : ends_[id]) same_.join(ends_[id].front(), end);
    }
    for (const SameTypeGroup& group : constraints_.groups) {
      if (!constraints_.groups_are_binding || !can_yield(group.value, required_types)) continue;
      for (const NodeId node : group.nodes) same_.join(ends_[group.value].front(), choice_of(node));
    }
    for (NodeId id = 0; id < std::ssize(required_types); ++id) {
      if (required_types[id] == RequiredType::fp32) same_.join(choice_of(id), kFp32);
    }
    for (NodeId id = 0; id < std::ssize(required_types); ++id) {
      if (required_types[id] == RequiredType::low && same_.find(choice_of(id)) != kFp32)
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

  void fill(NodeId id, RequiredType required, NodePlan& node) {
    const NodeConstraint& constraint = constraints_.nodes[id];
    const bool low = is_low(choice_of(id));
    node.low = low && !constraint.widens;
    node.reads.reserve(constraint.inputs.size());
    for (const OperandType type : constraint.inputs) {
      const std::int32_t choice = choice_of(id, type);
      node.reads.push_back(choice == kNone ? std::nullopt : std::optional(is_low(choice)));
    }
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

Plan make_plan(const Graph& graph, const Constraints& constraints, std::span<const Pin> pins) {
  return Planner(graph, constraints).run(pins);
}

}  // namespace mezzo::onnx
