// Computations that are spelled as several harmless ops, and that 16 bits break as a whole.

#include <algorithm>
#include <functional>
#include <utility>

#include "core/einsum.h"
#include "onnx/io/elements.h"
#include "onnx/plan/fp32_constraints.h"

namespace mezzo::onnx {
namespace {

constexpr std::string_view kNormalisation = "it is part of a normalisation";

// What a value is made from. Each kind absorbs those before it.
enum class Origin : std::uint8_t {
  constant,
  count,      // Shapes, ranges and integers.
  statistic,  // A reduction.
  data,
};

class Idioms {
 public:
  Idioms(const Graph& graph, Fp32Constraints& constraints)
      : graph_(graph),
        constraints_(constraints),
        origins_(graph.values.size(), Origin::data),
        deep_(graph.values.size()),
        squares_(graph.values.size()),
        squares_constrained_(graph.nodes.size()) {
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) trace(id);
  }

  void constrain_quantized() {
    const Fp32Constraint constraint = {.strength = Strength::firm,
                                       .reason = "it lies between quantization ops"};
    const auto step = [&](NodeId id) {
      constraints_.add(id, constraint);
      return is_light(graph_.nodes[id]);
    };
    const auto quantizes = [](const Node& node) { return in_families(node, "quantize"); };
    walk(Way::back, operands_of(&Node::inputs, quantizes), step);
    walk(Way::forth, operands_of(&Node::outputs, quantizes), step);
  }

  void constrain_indices() {
    const auto casts_to = [&](const Node& node, std::size_t least_bits) {
      if (!is_any_of(node, "Cast CastLike") || node.outputs[0].value == kNone) return false;
      const std::int32_t type = graph_.values[node.outputs[0].value].type;
      return is_integral(type) && type != element::kBool && element_bits(type) >= least_bits;
    };
    auto indices = operands_of(&Node::inputs, [&](const Node& node) {
      return casts_to(node, 32) || is_any_of(node, "Range");
    });
    for (const Node& node : graph_.nodes) {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if ((i < 2 && is_any_of(node, "OneHot")) || (i > 0 && is_any_of(node, "Resize Upsample"))) {
          indices.push_back(node.inputs[i].value);
        }
      }
    }
    walk(Way::back, indices, [&](NodeId id) {
      constraints_.add(
          id, {.strength = Strength::firm, .reason = "its result becomes a shape or an index"});
      return is_light(graph_.nodes[id]) || !is_deep(graph_.nodes[id]);
    });
    const auto rounded = operands_of(&Node::inputs, [&](const Node& node) {
      return casts_to(node, 8) || in_families(node, "round");
    });
    walk(Way::back, rounded, [&](NodeId id) {
      if (!is_light(graph_.nodes[id])) return false;
      constraints_.add(
          id, {.strength = Strength::soft, .reason = "its result is rounded to whole numbers"});
      return true;
    });
  }

  // An angle's absolute error is its sine's, however large the angle is.
  void constrain_angles() {
    const auto sines = operands_of(&Node::outputs,
                                   [](const Node& node) { return is_any_of(node, "Sin Cos Tan"); });
    walk(Way::back, sines, [&](NodeId id) {
      const Node& node = graph_.nodes[id];
      if (is_deep(node)) return false;
      constraints_.add(id, {.strength = is_product(node) ? Strength::firm : Strength::soft,
                            .reason = "it computes an angle from positions"});
      return true;
    });
  }

  // What is added to a 16-bit sum is lost once the sum is large.
  void constrain_running_sums() {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& state = graph_.nodes[id];
      if (scatters_with_reduction(state)) {
        constraints_.add(
            id, {.strength = Strength::soft, .reason = "it sums into its result, one at a time"});
      }
      if (state.role != Role::channel || state.outputs.size() != 2) continue;
      std::vector<NodeId> path;
      bool closed = false;
      bool adds = false;
      walk(Way::back, {state.inputs[1].value}, [&](NodeId earlier) {
        const Node& node = graph_.nodes[earlier];
        closed |= earlier == id;
        if (node.graph == state.graph || !is_any_of(node, "Add Sub Sum Mul Identity If"))
          return false;
        adds |= is_any_of(node, "Add Sub Sum");
        path.push_back(earlier);
        return true;
      });
      if (!closed || !adds) continue;
      path.push_back(id);
      for (const NodeId node : path) {
        constraints_.add(node, {.strength = Strength::soft,
                                .reason = "it keeps a sum over the trips of a loop"});
      }
    }
  }

 private:
  enum class Way : std::uint8_t { back, forth };

  [[nodiscard]] bool is_float(ValueId value) const {
    return value != kNone && is_floating(graph_.values[value].type);
  }

  [[nodiscard]] std::vector<ValueId> operands_of(std::vector<Operand> Node::* side,
                                                 const auto& wanted) const {
    std::vector<ValueId> values;
    for (const Node& node : graph_.nodes) {
      if (node.role != Role::op || !wanted(node)) continue;
      for (const Operand& operand : node.*side) values.push_back(operand.value);
    }
    return values;
  }

  // Calls `step` once for each node that floating values lead to, and goes on where it says so.
  void walk(Way way, std::vector<ValueId> pending, const std::function<bool(NodeId)>& step) {
    ++walks_;
    walked_.resize(graph_.nodes.size());
    const auto visit = [&](NodeId id) {
      if (std::exchange(walked_[id], walks_) == walks_ || !step(id)) return;
      const Node& node = graph_.nodes[id];
      for (const Operand& next : way == Way::back ? node.inputs : node.outputs)
        pending.push_back(next.value);
    };
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (!is_float(value)) continue;
      if (way == Way::back) {
        visit(graph_.values[value].producer);
      } else {
        std::ranges::for_each(graph_.values[value].consumers, visit);
      }
    }
  }

  [[nodiscard]] bool is_deep(const Node& node) const {
    return std::ranges::any_of(node.outputs, [&](const Operand& output) {
      return output.value != kNone && deep_[output.value];
    });
  }

  // A column times a row, which is how models multiply positions by frequencies. Where inference
  // has lost the shapes, a product of a count and of a constant that was reshaped for it is one.
  [[nodiscard]] bool is_outer_product(const Node& node) const {
    if (is_any_of(node, "Einsum")) {
      return sums_nothing(std::get<std::string>(attribute_of(node, "equation").value_or("")));
    }
    if (!is_any_of(node, "MatMul")) return false;
    const auto& left = input_of(graph_, node, 0)->shape;
    const auto& right = input_of(graph_, node, 1)->shape;
    const std::int64_t depth = std::max(left && !left->empty() ? left->back() : -1,
                                        right && right->size() > 1 ? right->end()[-2] : -1);
    const auto [first, second] =
        std::minmax(origins_[node.inputs[0].value], origins_[node.inputs[1].value]);
    return depth == 1 || (depth < 0 && first == Origin::constant && second == Origin::count);
  }

  // A few coordinates times many frequencies.
  [[nodiscard]] bool spreads_coordinates(const Node& node) const {
    if (!is_any_of(node, "MatMul Gemm")) return false;
    const auto& shape = input_of(graph_, node, 1)->shape;
    if (!shape || shape->size() != 2) return false;
    const bool transposed = number_of(node, "transB").value_or(0) != 0;
    const std::int64_t depth = (*shape)[transposed ? 1 : 0];
    return depth > 0 && depth <= 4 && (*shape)[transposed ? 0 : 1] >= 4 * depth;
  }

  [[nodiscard]] Origin origin_of(const Node& node, Origin inputs) const {
    if (node.role == Role::weight || is_any_of(node, "ConstantOfShape EyeLike"))
      return Origin::constant;
    if (is_any_of(node, "Range")) return Origin::count;
    if (node.role == Role::input || is_any_of(node, "Sin Cos")) return Origin::data;
    const Value* first = input_of(graph_, node, 0);
    if (is_any_of(node, "Cast") && !is_floating(first->type)) {
      if (graph_.nodes[first->producer].role == Role::weight) return Origin::constant;
      return element_bits(first->type) > 8 ? Origin::count : Origin::data;
    }
    if (reduces(node) || roots_squares(node)) return Origin::statistic;
    if (is_any_of(node, "Gather") && inputs == Origin::constant)
      return Origin::data;  // Embeddings.
    const bool keeps = moves_values(node) ||
                       in_families(node, "arithmetic pow log exp round conversion") ||
                       (is_product(node) && is_outer_product(node));
    return keeps ? inputs : Origin::data;
  }

  [[nodiscard]] bool reduces(const Node& node) const {
    return in_families(node, "sum mean") || is_any_of(node, "ReduceL1 ReduceL2 ReduceSumSquare") ||
           (is_any_of(node, "AveragePool GlobalAveragePool") && squares_[node.inputs[0].value]);
  }

  [[nodiscard]] bool roots_squares(const Node& node) const {
    return is_any_of(node, "Sqrt Reciprocal Log") && squares_[node.inputs[0].value];
  }

  // A square, or a sum of squares with constant weights.
  [[nodiscard]] bool gives_squares(const Node& node) const {
    if (squares_itself(node)) return true;
    if (!moves_values(node) && !is_any_of(node, "Add Sum Mul Div MatMul Gemm Conv Max Clip"))
      return false;
    bool any = false;
    for (const Operand& input : node.inputs) {
      if (!is_float(input.value)) continue;
      if (!squares_[input.value] && origins_[input.value] != Origin::constant) return false;
      any |= squares_[input.value];
    }
    return any;
  }

  // Squares leave the range at both ends long before their root does.
  void constrain_squares(NodeId id, ValueId squares) {
    const auto constraint = [&](NodeId constrained) {
      constraints_.add(
          constrained,
          {.strength = is_product(graph_.nodes[constrained]) ? Strength::firm : Strength::soft,
           .reason = kNormalisation});
    };
    constraint(id);
    walk(Way::back, {squares}, [&](NodeId earlier) {
      const Node& node = graph_.nodes[earlier];
      if (node.outputs[0].value == kNone || !squares_[node.outputs[0].value] ||
          std::exchange(squares_constrained_[earlier], 1) != 0)
        return false;
      constraint(earlier);
      return !squares_itself(node);
    });
  }

  void constrain_statistic(NodeId id, Origin inputs, bool reads_statistic) {
    const Node& node = graph_.nodes[id];
    const Fp32Constraint constraint = {.strength = Strength::soft, .reason = kNormalisation};
    if (const bool divides = is_any_of(node, "Div");
        divides || reduces(node) || roots_squares(node)) {
      const ValueId operand = node.inputs[divides ? 1 : 0].value;
      if (squares_[operand]) constrain_squares(id, operand);
    }
    // The op that brings the statistic back to the data is the last.
    const bool alone = inputs == Origin::statistic && in_families(node, "arithmetic pow log exp");
    if (!reads_statistic || !(alone || is_any_of(node, "Add Sub Mul Div"))) return;
    constraints_.add(id, constraint);
    std::vector<ValueId> statistics;
    for (const Operand& input : node.inputs) {
      if (is_float(input.value) && origins_[input.value] == Origin::statistic)
        statistics.push_back(input.value);
    }
    walk(Way::back, statistics, [&](NodeId earlier) {
      const bool fresh =
          constraints_[earlier].strength == Strength::none && moves_values(graph_.nodes[earlier]);
      if (fresh) constraints_.add(earlier, constraint);
      return fresh;
    });
  }

  void trace(NodeId id) {
    const Node& node = graph_.nodes[id];
    Origin inputs = Origin::constant;
    bool reads_statistic = false;
    bool deep = is_product(node) && !is_outer_product(node) && !spreads_coordinates(node);
    for (const Operand& input : node.inputs) {
      if (!is_float(input.value)) continue;
      inputs = std::max(inputs, origins_[input.value]);
      reads_statistic |= origins_[input.value] == Origin::statistic;
      deep |= deep_[input.value];
    }
    constrain_statistic(id, inputs, reads_statistic);
    const Origin origin = origin_of(node, inputs);
    if (inputs == Origin::count && (origin == Origin::count || is_light(node))) {
      constraints_.add(id, {.strength = is_product(node) ? Strength::firm : Strength::soft,
                            .reason = "it computes with positions or sizes"});
    }
    const bool square = gives_squares(node);
    for (const Operand& output : node.outputs) {
      if (!is_float(output.value)) continue;
      origins_[output.value] = origin;
      deep_[output.value] = deep;
      squares_[output.value] = square;
    }
  }

  const Graph& graph_;
  Fp32Constraints& constraints_;
  std::vector<Origin> origins_;
  std::vector<bool> deep_;  // A sum of products went into it.
  std::vector<bool> squares_;
  std::vector<char> squares_constrained_;
  std::vector<int> walked_;  // For each node, the last walk that came by.
  int walks_ = 0;
};

}  // namespace

bool moves_values(const Node& node) { return in_families(node, "movement indexing control"); }

bool scatters_with_reduction(const Node& node) {
  const ArgumentValue none = "none";
  return is_any_of(node, "ScatterElements ScatterND") &&
         attribute_of(node, "reduction").value_or(none) != none;
}

bool squares_itself(const Node& node) {
  return is_any_of(node, "Pow") || (is_any_of(node, "Mul Einsum") && node.inputs.size() == 2 &&
                                    node.inputs[0].value == node.inputs[1].value);
}

bool is_light(const Node& node) {
  return moves_values(node) ||
         in_families(
             node, "arithmetic activation sigmoid erf round exp log pow steep dropout conversion");
}

void constrain_by_idiom(const Graph& graph, Fp32Constraints& constraints) {
  Idioms idioms(graph, constraints);
  idioms.constrain_quantized();
  idioms.constrain_indices();
  idioms.constrain_angles();
  idioms.constrain_running_sums();
}

}  // namespace mezzo::onnx
