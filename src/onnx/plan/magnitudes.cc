// Interval arithmetic on guesses: a tensor that depends on the data is taken to lie within ±1, and
// constants move it from there. That finds masks and scale factors without data. Infinities are
// left out, since every format has them.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/formats.h"
#include "onnx/io/elements.h"
#include "onnx/plan/fp32_constraints.h"

namespace mezzo::onnx {
namespace {

Interval between(std::initializer_list<double> ends, bool constant) {
  constexpr double kFar = 1e100;  // Keeps products of bounds finite.
  const double low = std::clamp(std::min(ends), -kFar, kFar);
  const double high = std::clamp(std::max(ends), -kFar, kFar);
  return {.low = low, .high = high, .constant = constant, .smallest = std::max({0.0, low, -high})};
}

Interval around_zero(double bound) { return between({-bound, bound}, false); }

Interval hull(const Interval& a, const Interval& b) {
  return between({a.low, a.high, b.low, b.high}, a.constant && b.constant);
}

Interval sum(const Interval& a, const Interval& b) {
  return between({a.low + b.low, a.high + b.high}, a.constant && b.constant);
}

Interval negated(const Interval& a) { return between({-a.low, -a.high}, a.constant); }

Interval product(const Interval& a, const Interval& b) {
  return between({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high},
                 a.constant && b.constant);
}

// A guessed divisor may come near zero, but then so, as a rule, does what it divides.
Interval inverse(const Interval& a) {
  if (magnitude(a) == 0) return {};
  if (!a.constant || a.smallest == 0) return around_zero(1 / magnitude(a));
  return between(
      {a.low < 0 ? -1 / a.smallest : 1 / a.high, a.high > 0 ? 1 / a.smallest : 1 / a.low}, true);
}

Interval larger(const Interval& a, const Interval& b) {
  return between({std::max(a.low, b.low), std::max(a.high, b.high)}, a.constant && b.constant);
}

Interval smaller(const Interval& a, const Interval& b) {
  return negated(larger(negated(a), negated(b)));
}

Interval power(const Interval& a, double exponent) {
  if (a.constant && a.low > 0) {
    return between({std::pow(a.low, exponent), std::pow(a.high, exponent)}, true);
  }
  return exponent > 0 ? around_zero(std::pow(magnitude(a), exponent)) : Interval{};
}

Interval interval_of(const kernels::Extent& extent) {
  if (extent.finite == 0) return between({0}, true);
  Interval interval = between({extent.lowest, extent.highest}, true);
  interval.smallest = std::isfinite(extent.smallest) ? extent.smallest : 0;
  return interval;
}

class Magnitudes {
 public:
  Magnitudes(const Graph& graph, const Extents& extents, Dtype dtype)
      : graph_(graph), dtype_(dtype), intervals_(graph.values.size()) {
    for (int pass = 0; pass < passes_over(graph); ++pass) {
      for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
        const Node& node = graph.nodes[id];
        const auto& extent = extents[id];
        const Interval result = extent ? interval_of(*extent) : result_of(node);
        for (const Operand& output : node.outputs) {
          if (output.value != kNone) intervals_[output.value] = result;
        }
      }
    }
  }

  const Interval& operator[](ValueId value) const { return intervals_[value]; }
  [[nodiscard]] Intervals intervals() && { return std::move(intervals_); }
  [[nodiscard]] bool too_large(const Interval& a) const {
    return magnitude(a) > largest_finite(dtype_);
  }
  [[nodiscard]] bool too_small(const Interval& a) const {
    return magnitude(a) > 0 && magnitude(a) < smallest_normal(dtype_);
  }

 private:
  [[nodiscard]] Interval input(const Node& node, std::size_t index, Interval absent = {}) const {
    return input_of(graph_, node, index) == nullptr ? absent : intervals_[node.inputs[index].value];
  }

  // Over the inputs that hold the node's data, as opposed to its indices and axes.
  [[nodiscard]] Interval over_data(const Node& node, const auto& combine) const {
    const bool selects = is_any_of(node, "Where OneHot");
    const Value* data = input_of(graph_, node, selects ? 2 : 0);
    const bool all_alike =
        data != nullptr && (is_floating(data->type) || !in_families(node, "movement indexing") ||
                            is_any_of(node, "Concat Where"));
    std::optional<Interval> result;
    for (const Operand& operand : node.inputs) {
      if (operand.value == kNone) continue;
      const Value& value = graph_.values[operand.value];
      if (&value != data && (!all_alike || value.type != data->type)) continue;
      result = result ? combine(*result, intervals_[operand.value]) : intervals_[operand.value];
    }
    return result.value_or(Interval{});
  }

  [[nodiscard]] std::optional<Interval> arithmetic(const Node& node) const {
    const Interval a = input(node, 0);
    const Interval b = input(node, 1);
    if (is_any_of(node, "Add Sum")) return over_data(node, sum);
    if (is_any_of(node, "Sub")) return sum(a, negated(b));
    if (is_any_of(node, "Mul")) return product(a, b);
    if (is_any_of(node, "Div")) return product(a, inverse(b));
    if (is_any_of(node, "Neg")) return negated(a);
    if (is_any_of(node, "Max")) return over_data(node, larger);
    if (is_any_of(node, "Min")) return over_data(node, smaller);
    if (is_any_of(node, "Sqrt")) return power(a, 0.5);
    if (is_any_of(node, "Reciprocal")) return a.constant ? inverse(a) : Interval{};
    if (is_any_of(node, "Pow")) return b.constant && b.low == b.high ? power(a, b.low) : Interval{};
    if (is_any_of(node, "Relu")) return larger(a, between({0}, true));
    if (is_any_of(node, "Clip")) {
      // A bound that is an infinity has the interval of no numbers, which is zero's.
      const Interval low = input(node, 1, between({number_of(node, "min").value_or(a.low)}, true));
      const Interval high =
          input(node, 2, between({number_of(node, "max").value_or(a.high)}, true));
      return smaller(larger(a, low), magnitude(high) == 0 ? a : high);
    }
    return std::nullopt;
  }

  [[nodiscard]] Interval result_of(const Node& node) const {
    if (node.role == Role::input || node.outputs.empty()) return {};
    if (const auto result = arithmetic(node)) return *result;
    const Interval a = input(node, 0);
    if (is_any_of(node, "Cast Abs") || in_families(node, "interpolate dropout round")) return a;
    if (is_any_of(node, "Pad")) {
      return hull(over_data(node, hull), between({number_of(node, "value").value_or(0)}, true));
    }
    if (moves_values(node)) return over_data(node, hull);
    if (in_families(node, "random")) {
      const auto number = [&](const char* name) {
        return std::abs(number_of(node, name).value_or(0));
      };
      return around_zero(
          std::max({1.0, number("low"), number("high"), number("mean") + (6 * number("scale"))}));
    }
    if (const auto alpha = is_product(node) ? number_of(node, "alpha") : std::nullopt;
        alpha && alpha != 1) {
      return around_zero(std::abs(*alpha));
    }
    // The rest bring ordinary numbers to ordinary numbers, so only extremes are followed.
    const Interval b = in_families(node, "matmul conv") ? input(node, 1) : Interval{};
    if (!too_large(a) && !too_small(a) && !too_large(b) && !too_small(b)) return {};
    if (in_families(node, "matmul conv")) return around_zero(magnitude(a) * magnitude(b));
    // Masked elements lose against the others.
    if (is_any_of(node, "ReduceMax MaxPool GlobalMaxPool"))
      return larger(a, negated(between({1}, true)));
    if (is_any_of(node, "ReduceMin")) return smaller(a, between({1}, true));
    const bool bounded = in_families(node,
                                     "softmax layer_norm rms_norm batch_norm group_norm "
                                     "instance_norm sigmoid erf exp log attention rnn query") ||
                         (in_families(node, "comparison") && !is_any_of(node, "TopK Unique")) ||
                         is_any_of(node,
                                   "Tanh Sin Cos Atan Asinh Sign Softsign HardSigmoid Hardmax "
                                   "LpNormalization MeanVarianceNormalization");
    return bounded ? Interval{} : between({a.low, a.high}, false);
  }

  const Graph& graph_;
  Dtype dtype_;
  Intervals intervals_;
};

// A tiny bias is lost in the sum whatever its type. A tiny number that is added everywhere is there
// for when the sum is zero.
bool is_bias(const Graph& graph, const Node& node, ValueId value, const Interval& interval) {
  if (is_any_of(node, "Add Sub Sum")) return interval.constant && interval.low != interval.high;
  return interval.constant &&
         (is_product(node) ||
          in_families(node, "layer_norm batch_norm group_norm instance_norm")) &&
         input_of(graph, node, 0) != &graph.values[value] &&
         input_of(graph, node, 1) != &graph.values[value];
}

// Follows a sum that an epsilon keeps from zero to the division or logarithm that needs it so.
void constrain_guarded(const Graph& graph, NodeId guard, std::vector<bool>& seen,
                       Fp32Constraints& constraints) {
  const Fp32Constraint constraint = {.strength = Strength::firm,
                                     .reason = "it relies on an epsilon that 16 bits lose"};
  std::vector<std::pair<NodeId, bool>> pending = {{guard, false}};
  while (!pending.empty()) {
    const auto [id, inverted] = pending.back();
    pending.pop_back();
    if (graph.nodes[id].outputs.empty() || graph.nodes[id].outputs[0].value == kNone) continue;
    const ValueId value = graph.nodes[id].outputs[0].value;
    for (const NodeId next : graph.values[value].consumers) {
      const Node& node = graph.nodes[next];
      const bool passes = moves_values(node) || in_families(node, "sum mean pool") ||
                          is_any_of(node, "ReduceMax ReduceMin Sqrt Abs Neg");
      if (seen[next] || !(passes || is_light(node))) continue;
      seen[next] = true;
      constraints.add(next, constraint);
      // 1 / x is large until it is multiplied, whether Reciprocal or Div spells it.
      const bool reciprocal = is_any_of(node, "Div") &&
                              graph.nodes[input_of(graph, node, 0)->producer].role == Role::weight;
      if (reciprocal || is_any_of(node, "Reciprocal Pow")) {
        pending.emplace_back(next, true);
      } else if (passes || (!inverted && is_any_of(node, "Mul"))) {
        pending.emplace_back(next, inverted);
      }
    }
  }
}

Fp32Constraint constraint_for(bool large, bool constant) {
  if (large && constant)
    return {.strength = Strength::hard,
            .reason = "it has a constant that is too large for 16 bits"};
  if (large)
    return {.strength = Strength::firm,
            .reason = "a mask or factor makes its values too large for 16 bits"};
  return {.strength = Strength::firm,
          .reason = constant ? "it has a constant that is too small for 16 bits"
                             : "a factor makes its values too small for 16 bits"};
}

// Only the differences between scores count, and an offset such as -10,000 rounds those away.
void constrain_offset_scores(const Graph& graph, const Magnitudes& magnitudes, Dtype dtype,
                             Fp32Constraints& constraints) {
  std::vector<bool> needs_digits(graph.values.size());
  for (auto id = static_cast<NodeId>(graph.nodes.size()) - 1; id >= 0; --id) {
    const Node& node = graph.nodes[id];
    const bool passes = is_light(node) && !node.outputs.empty() && node.outputs[0].value != kNone &&
                        needs_digits[node.outputs[0].value];
    bool constrained = passes;
    for (const Operand& input : node.inputs) {
      if (input.value == kNone || !(passes || in_families(node, "softmax log_softmax"))) continue;
      if (magnitude(magnitudes[input.value]) * unit_roundoff(dtype) <= 0.125) continue;
      needs_digits[input.value] = constrained = true;
    }
    if (constrained)
      constraints.add(id, {.strength = Strength::soft,
                           .reason = "a mask or offset would round its scores away"});
  }
}

}  // namespace

double magnitude(const Interval& a) { return std::max(std::abs(a.low), std::abs(a.high)); }

Intervals constrain_by_magnitude(const Graph& graph, const Extents& extents, Dtype dtype,
                                 Fp32Constraints& constraints) {
  Magnitudes magnitudes(graph, extents, dtype);
  std::vector<bool> guarded(graph.nodes.size());
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Value& value = graph.values[id];
    const Interval& interval = magnitudes[id];
    const bool large = magnitudes.too_large(interval);
    if (value.type != element::kFloat || (!large && !magnitudes.too_small(interval))) continue;
    const Fp32Constraint constraint = constraint_for(large, extents[value.producer].has_value());
    if (large || graph.nodes[value.producer].role != Role::weight)
      constraints.add(value.producer, constraint);
    for (const NodeId consumer : value.consumers) {
      const Node& node = graph.nodes[consumer];
      if (!large && is_bias(graph, node, id, interval)) continue;
      constraints.add(consumer, constraint);
      if (!large && is_any_of(node, "Add Sub Sum Max Clip Where")) {
        constrain_guarded(graph, consumer, guarded, constraints);
      }
    }
  }
  constrain_offset_scores(graph, magnitudes, dtype, constraints);
  return std::move(magnitudes).intervals();
}

}  // namespace mezzo::onnx
