// Rounding costs every number the same few digits. Some readers need just those digits, and so
// magnify the loss: the sine of a large angle, the logarithm of a probability, the difference of
// two coordinates. Whether one does depends on what kind of numbers it reads.
//   1. Forwards, find the kinds of each value. A kind starts at a source, such as a Sigmoid, and
//      lasts through the ops that keep its numbers as they lie.
//   2. kMagnifiers says which reader magnifies the rounding of which kinds.
//   3. Backwards from each such reader, keep in fp32 every node that passes that kind on, up to and
//      including its source.

#include <algorithm>
#include <array>

#include "core/formats.h"
#include "onnx/io/elements.h"
#include "onnx/plan/fp32_constraints.h"

namespace mezzo::onnx {
namespace {

using Kinds = unsigned;
constexpr Kinds kRaw = 1U << 0U;        // The caller's numbers, of any size and with any offset.
constexpr Kinds kFiltered = 1U << 1U;   // A linear function of those, such as a spectrum.
constexpr Kinds kPower = 1U << 2U;      // Squares of either, which span many decades.
constexpr Kinds kSaturated = 1U << 3U;  // Crowded against a bound, as probabilities are.
constexpr Kinds kWhole = 1U << 4U;      // Ids and counts.
constexpr Kinds kLarge = 1U << 5U;      // Far larger than their differences: phases, coordinates.
constexpr Kinds kMasked = 1U << 6U;     // Scores with the caller's numbers added.
constexpr Kinds kFaint = 1U << 7U;      // From weights of which some are below the type's range.
constexpr Kinds kComputed = 1U << 8U;   // Any result of elementwise arithmetic.
constexpr Kinds kSquares = 1U << 9U;    // Squares of anything, and their sums.
constexpr Kinds kProduct = 1U << 10U;   // The result of a product, such as a cosine.
constexpr Kinds kPhase = 1U << 11U;     // The caller's numbers times large weights.

// Arithmetic keeps the first kinds if all its data has them, and the second if any has.
constexpr Kinds kOfAll = kRaw | kFiltered | kPower | kSaturated | kWhole | kSquares | kProduct;
constexpr Kinds kOfAny = kLarge | kMasked | kFaint | kPhase;

constexpr double kLargeConstant = 16;

// With this gain, the spacing of fp16's smallest numbers grows to its spacing near 1.
constexpr double kLargeGain = 4096;

// Below this, fp16 has fewer than eight bits left.
constexpr double kTinyVariance = 0x1p-17;

bool saturates(const Node& node) {
  return in_families(node, "sigmoid softmax erf") || is_any_of(node, "Tanh Softsign Softplus");
}

// The kinds of input from which the node makes results of these kinds.
Kinds inherited(const Node& node, Kinds kinds) {
  if (saturates(node) || in_families(node, "round")) return 0;
  if (is_product(node)) kinds &= kPower | kFiltered | kSquares;
  if ((kinds & kPower) != 0) kinds |= kFiltered;
  if ((kinds & (kFiltered | kMasked)) != 0) kinds |= kRaw;
  return kinds;
}

enum class When : std::uint8_t { always, all_data, expanded_square, uneven_gain, tiny_variance };

struct Magnifier {
  Words ops;
  std::size_t input;  // With `all_data` and `expanded_square`, every input counts.
  Kinds kinds;
  std::string_view reason;
  When when = When::always;
};

constexpr std::string_view kByAngle = "a sine or a remainder would magnify its rounding";
constexpr std::string_view kByPole = "a logarithm or a division would magnify its rounding";
constexpr std::string_view kByRank = "rounding would tie values that are ranked or compared";
constexpr std::string_view kByDifference = "a difference would magnify its rounding";
constexpr std::string_view kByInput = "it works on raw inputs, whose size and offset are not known";
constexpr std::string_view kByMask = "it takes a mask from an input, which 16 bits may not hold";
constexpr std::string_view kByPlace = "it computes coordinates or ids, which need their digits";
constexpr std::string_view kByGain = "a large gain would magnify values too small for 16 bits";

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kMagnifiers = std::to_array<Magnifier>({
    {"Sin Cos Tan Mod", 0, kLarge | kRaw | kPhase, kByAngle},
    {"Log Log1p", 0, kSaturated | kPower | kRaw, kByPole},
    {"Reciprocal", 0, kSaturated | kRaw, kByPole},
    {"Div", 1, kSaturated | kRaw, kByPole},
    {"Acos Asin Acosh Atanh", 0, kComputed | kSaturated | kProduct, kByPole},
    {"TopK ArgMax ArgMin Hardmax Unique", 0, kSaturated | kRaw | kWhole | kLarge, kByRank},
    {"NonMaxSuppression", 1, kSaturated, kByRank},
    {"Equal Greater GreaterOrEqual Less LessOrEqual", 0, kSaturated | kRaw | kWhole | kLarge,
     kByRank, When::all_data},
    {"Sub", 0, kSaturated | kLarge | kWhole, kByDifference, When::all_data},
    {"Add Sub", 0, kSquares | kProduct | kPower, kByDifference, When::expanded_square},
    {"Add Sub Mul Div", 0, kRaw, kByInput, When::all_data},
    {"BatchNormalization GroupNormalization InstanceNormalization LayerNormalization", 0, kRaw,
     kByInput},
    {"Softmax LogSoftmax", 0, kMasked, kByMask},
    {"Attention", 3, kRaw, kByMask},
    {"com.microsoft::Attention com.microsoft::MultiHeadAttention", 5, kRaw, kByMask},
    {"com.microsoft::GroupQueryAttention", 10, kRaw, kByMask},
    {"GridSample RoiAlign MaxRoiPool", 1, kComputed | kRaw, kByPlace},
    {"DeformConv", 2, kRaw, kByPlace},
    {"NonMaxSuppression", 0, kComputed | kRaw, kByPlace},
    {"Mul Div MatMul Gemm Conv", 0, kFaint, kByGain, When::uneven_gain},
    {"BatchNormalization", 0, kFaint | kComputed, kByGain, When::tiny_variance},
});
// NOLINTEND(modernize-use-designated-initializers)

class Magnification {
 public:
  Magnification(const Graph& graph, const Intervals& intervals, Dtype dtype,
                std::function<bool(const Node&)> is_rounded, Fp32Constraints& constraints)
      : graph_(graph),
        intervals_(intervals),
        dtype_(dtype),
        is_rounded_(std::move(is_rounded)),
        constraints_(constraints),
        kinds_(graph.values.size()),
        kept_(graph.values.size()) {}

  void find_kinds() {
    for (int pass = 0; pass < passes_over(graph_); ++pass) {
      for (const Node& node : graph_.nodes) {
        const Kinds kinds = node.role == Role::input && !is_rounded_(node) ? kRaw : kinds_of(node);
        for (const Operand& output : node.outputs) {
          if (is_data(output)) kinds_[output.value] = kinds;
        }
      }
    }
  }

  void constrain_before(NodeId id) {
    const Node& node = graph_.nodes[id];
    if (node.role == Role::output && !is_rounded_(node)) {
      keep(node.inputs[0], kWhole | kLarge, kByPlace);
      keep(node.inputs[0], kSaturated, kByRank);  // The caller ranks scores.
    }
    if (node.role != Role::op) return;
    for (const Magnifier& magnifier : kMagnifiers) {
      if (!is_any_of(node, magnifier.ops)) continue;
      const bool all = magnifier.when == When::all_data || magnifier.when == When::expanded_square;
      const Data data = data_of(node);
      const Kinds of_data = magnifier.when == When::all_data ? data.all : data.any;
      const Kinds kinds = magnifier.kinds & (all ? of_data : at(node, magnifier.input));
      if (!applies(magnifier, node, kinds)) continue;
      constrain(id, magnifier.reason);
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if (all || magnifier.when == When::uneven_gain || i == magnifier.input)
          keep(node.inputs[i], kinds, magnifier.reason);
      }
    }
  }

 private:
  struct Data {
    Kinds all = 0;
    Kinds any = 0;
    int count = 0;
  };

  [[nodiscard]] bool is_float(const Operand& operand) const {
    return operand.value != kNone && is_floating(graph_.values[operand.value].type);
  }

  [[nodiscard]] bool is_data(const Operand& operand) const {
    return is_float(operand) && !intervals_[operand.value].constant;
  }

  [[nodiscard]] Kinds at(const Node& node, std::size_t input) const {
    return input_of(graph_, node, input) == nullptr ? 0 : kinds_[node.inputs[input].value];
  }

  [[nodiscard]] Data data_of(const Node& node) const {
    Data data;
    for (const Operand& input : node.inputs) {
      if (!is_data(input)) continue;
      data.all = data.count++ == 0 ? kinds_[input.value] : data.all & kinds_[input.value];
      data.any |= kinds_[input.value];
    }
    return data;
  }

  // Whether `holds(least, most)` is true of the magnitudes that a constant input brings in.
  [[nodiscard]] bool any_constant(const Node& node, const auto& holds) const {
    return std::ranges::any_of(node.inputs, [&](const Operand& input) {
      if (!is_float(input) || is_data(input)) return false;
      const Interval& constant = intervals_[input.value];
      if (constant.smallest == 0) return holds(0.0, magnitude(constant));
      const bool divides = &input != node.inputs.data() && is_any_of(node, "Div");
      return divides ? holds(1 / magnitude(constant), 1 / constant.smallest)
                     : holds(constant.smallest, magnitude(constant));
    });
  }

  [[nodiscard]] bool applies(const Magnifier& magnifier, const Node& node, Kinds kinds) const {
    if (magnifier.when == When::tiny_variance) {
      const Interval& variance = intervals_[node.inputs[4].value];
      return has_narrow_range(dtype_) && variance.constant &&
             variance.low + number_of(node, "epsilon").value_or(0) < kTinyVariance;
    }
    if (magnifier.when == When::expanded_square) {
      // As in a variance from the mean of squares, or a distance from two norms and a product.
      const auto fits = [&](std::size_t i) { return (at(node, i) & (kSquares | kProduct)) != 0; };
      const Kinds needed = is_any_of(node, "Add") ? kSquares | kProduct : kSquares;
      const bool adds_alike = is_any_of(node, "Add") && (at(node, 0) & at(node, 1) & needed) != 0;
      return (kinds & needed) == needed && !adds_alike && fits(0) && fits(1);
    }
    if (kinds == 0 || magnifier.when != When::uneven_gain) return kinds != 0;
    return any_constant(node, [](double least, double most) {
      return most >= kLargeGain && most >= least * kLargeGain;
    });
  }

  [[nodiscard]] Kinds kinds_of_arithmetic(const Node& node, const Data& data) const {
    Kinds kinds = kComputed | (data.all & kOfAll) | (data.any & kOfAny);
    if ((kinds & (kRaw | kFiltered)) != 0 && (squares_itself(node) || is_any_of(node, "Abs")))
      kinds = (kinds & ~kFiltered) | kPower;
    if (squares_itself(node)) kinds = (kinds & ~kProduct) | kSquares;
    if (data.count > 1 && is_any_of(node, "Add Sub Sum")) {
      if ((data.any & ~data.all & kRaw) != 0) kinds |= kMasked;
      if ((data.any & ~data.all & kWhole) != 0) kinds |= kLarge;
    }
    const auto is_large = [](double, double most) { return most >= kLargeConstant; };
    if (any_constant(node, is_large) && is_any_of(node, "Add Sub Sum Mul Div")) kinds |= kLarge;
    return kinds;
  }

  [[nodiscard]] Kinds kinds_of_product(const Node& node, const Data& data) const {
    if (!in_families(node, "matmul conv fft")) return 0;
    if (data.count != 1) return kProduct;
    const auto is_faint = [&](double least, double) {
      return least > 0 && least < smallest_normal(dtype_);
    };
    const auto is_large = [](double, double most) { return most >= kLargeConstant; };
    const bool makes_phases = (data.all & kRaw) != 0 && any_constant(node, is_large);
    return kProduct | (makes_phases ? kPhase : 0) | (data.all & (kPower | kSquares)) |
           ((data.all & (kRaw | kFiltered)) != 0 ? kFiltered : 0) |
           (has_narrow_range(dtype_) && any_constant(node, is_faint) ? kFaint : 0);
  }

  [[nodiscard]] Kinds kinds_of(const Node& node) const {
    const Data data = data_of(node);
    if (data.count == 0) {
      const Value* source = is_any_of(node, "Cast") ? input_of(graph_, node, 0) : nullptr;
      const bool counts = source != nullptr && is_integral(source->type);
      return (counts && element_bits(source->type) > 8) || is_any_of(node, "Range") ? kWhole : 0;
    }
    if (is_product(node) || in_families(node, "fft")) return kinds_of_product(node, data);
    if (saturates(node)) return kSaturated;
    if (is_any_of(node, "Sin Cos")) return 0;
    if (in_families(node, "arithmetic pow")) return kinds_of_arithmetic(node, data);
    if (moves_values(node) || in_families(node, "interpolate pool dropout conversion") ||
        is_any_of(node, "ReduceMax ReduceMin TopK")) {
      return data.any;
    }
    if (is_any_of(node, "Relu LeakyRelu PRelu"))
      return data.any & ~(kFiltered | kComputed | kProduct);
    if (in_families(node, "round")) return kWhole;
    if (in_families(node, "sum mean")) return data.all & kOfAll;
    if (is_any_of(node, "CumSum")) return kLarge | (data.all & kOfAll);
    const bool squares = is_any_of(node, "ReduceSumSquare ReduceL2");
    return (squares && (data.all & (kRaw | kFiltered)) != 0 ? kPower : 0) |
           (is_any_of(node, "ReduceSumSquare") ? kSquares : 0);
  }

  void constrain(NodeId id, std::string_view reason) {
    const bool product = is_product(graph_.nodes[id]);
    constraints_.add(id, {.strength = product ? Strength::firm : Strength::soft, .reason = reason});
  }

  void keep(const Operand& first, Kinds wanted, std::string_view reason) {
    std::vector<std::pair<ValueId, Kinds>> pending = {{first.value, wanted}};
    while (!pending.empty()) {
      auto [value, kinds] = pending.back();
      pending.pop_back();
      if (value == kNone) continue;
      kinds &= kinds_[value] & ~kept_[value];
      if (kinds == 0) continue;
      kept_[value] |= kinds;
      const NodeId writer = graph_.values[value].producer;
      constrain(writer, reason);
      const Node& node = graph_.nodes[writer];
      kinds = inherited(node, kinds);
      for (const Operand& input : node.inputs) pending.emplace_back(input.value, kinds);
    }
  }

  const Graph& graph_;
  const Intervals& intervals_;
  Dtype dtype_;
  std::function<bool(const Node&)> is_rounded_;
  Fp32Constraints& constraints_;
  std::vector<Kinds> kinds_;
  std::vector<Kinds> kept_;  // The kinds for which a value is in fp32 already.
};

}  // namespace

void constrain_by_magnification(const Graph& graph, const Intervals& intervals, Dtype dtype,
                                const std::function<bool(const Node&)>& is_rounded,
                                Fp32Constraints& constraints) {
  Magnification magnification(graph, intervals, dtype, is_rounded, constraints);
  magnification.find_kinds();
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) magnification.constrain_before(id);
}

}  // namespace mezzo::onnx
