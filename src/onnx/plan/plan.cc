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

std::int32_t choice_of(NodeId node, Tie tie) {
  if (tie == Tie::none || tie == Tie::any) return kNone;
  if (tie == Tie::node) return choice_of(node);
  return tie == Tie::low ? kLow : kFp32;
}

class Planner {
 public:
  Planner(const Graph& graph, const Claims& claims)
      : graph_(graph),
        claims_(claims),
        ends_(graph.values.size()),
        same_(choice_of(static_cast<NodeId>(graph.nodes.size()))) {
    for_each_end(&Node::outputs, &Claim::outputs);
    for_each_end(&Node::inputs, &Claim::inputs);
  }

  Plan run(std::span<const Pin> pins) && {
    Plan plan = {.dtype = claims_.dtype};
    std::vector<Demand> demands;
    plan.nodes.reserve(graph_.nodes.size());
    for (const Claim& claim : claims_.nodes) {
      demands.push_back(claim.demand);
      plan.nodes.push_back({.reason = claim.reason});
    }
    for (const Pin& pin : pins) {
      if (demands[pin.node] == Demand::fp32 || graph_.nodes[pin.node].proto == nullptr) continue;
      demands[pin.node] = pin.low ? Demand::low : Demand::fp32;
      plan.nodes[pin.node].reason = pin.reason;
    }
    join_sides(demands);
    low_ = min_cut(choice_of(static_cast<NodeId>(demands.size())), nets(), kLow, kFp32);
    for (NodeId id = 0; id < std::ssize(demands); ++id) {
      if (claims_.nodes[id].creates && demands[id] == Demand::either) settle_creator(id);
    }
    for (NodeId id = 0; id < std::ssize(demands); ++id) fill(id, demands[id], plan.nodes[id]);
    for (const auto& ends : ends_) plan.low_values.push_back(!ends.empty() && is_low(ends.front()));
    return plan;
  }

 private:
  void for_each_end(std::vector<Operand> Node::* operands, std::vector<Tie> Claim::* ties) {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (std::size_t i = 0; i < (claims_.nodes[id].*ties).size(); ++i) {
        const std::int32_t choice = choice_of(id, (claims_.nodes[id].*ties)[i]);
        if (choice != kNone) ends_[(graph_.nodes[id].*operands)[i].value].push_back(choice);
      }
    }
  }

  bool is_low(std::int32_t choice) { return low_[same_.find(choice)]; }

  // A weight is placed by its readers, and the caller's word on an input or a result stands.
  [[nodiscard]] bool can_yield(ValueId value, const std::vector<Demand>& demands) const {
    const NodeId writer = graph_.values[value].producer;
    return !ends_[value].empty() && ends_[value].front() != kLow &&
           !claims_.nodes[writer].creates &&
           (graph_.nodes[writer].role != Role::input || demands[writer] != Demand::low);
  }

  void join_sides(const std::vector<Demand>& demands) {
    for (ValueId id = 0; id < std::ssize(ends_); ++id) {
      if (graph_.values[id].container == Container::tensor) continue;
      for (const std::int32_t end : ends_[id]) same_.join(ends_[id].front(), end);
    }
    for (const Bond& bond : claims_.bonds) {
      if (!claims_.bonds_hold || !can_yield(bond.value, demands)) continue;
      for (const NodeId node : bond.nodes) same_.join(ends_[bond.value].front(), choice_of(node));
    }
    for (NodeId id = 0; id < std::ssize(demands); ++id) {
      if (demands[id] == Demand::fp32) same_.join(choice_of(id), kFp32);
    }
    for (NodeId id = 0; id < std::ssize(demands); ++id) {
      if (demands[id] == Demand::low && same_.find(choice_of(id)) != kFp32)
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
    for (const Bond& bond : claims_.bonds) {
      if (ends_[bond.value].empty()) continue;
      for (const NodeId node : bond.nodes)
        add_net(nets, {ends_[bond.value].front(), choice_of(node)}, kMostElements, false);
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

  void fill(NodeId id, Demand demand, NodePlan& node) {
    const Claim& claim = claims_.nodes[id];
    const bool low = is_low(choice_of(id));
    node.low = low && !claim.widens;
    node.reads.reserve(claim.inputs.size());
    for (const Tie tie : claim.inputs) {
      const std::int32_t choice = choice_of(id, tie);
      node.reads.push_back(choice == kNone ? std::nullopt : std::optional(is_low(choice)));
    }
    if (demand == Demand::low && !low)
      node.reason = "it shares a sequence, or a norm that runtimes fuse, with a node in fp32";
    if (demand != Demand::either) return;
    if (claim.creates) {
      node.reason = low ? "all that read it have 16 bits" : "not all that read it have 16 bits";
    } else {
      node.reason =
          low ? "it follows its neighbours in 16 bits" : "16 bits would save no casts there";
    }
  }

  const Graph& graph_;
  const Claims& claims_;
  // For each fp32 value, the choice that writes it and then those that read it.
  std::vector<std::vector<std::int32_t>> ends_;
  Partition same_;
  std::vector<bool> low_;
};

}  // namespace

Plan make_plan(const Graph& graph, const Claims& claims, std::span<const Pin> pins) {
  return Planner(graph, claims).run(pins);
}

}  // namespace mezzo::onnx
