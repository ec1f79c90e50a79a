#include "onnx/plan/operand_types.h"

#include <array>
#include <format>

#include "core/formats.h"
#include "onnx/graph/schemas.h"
#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

// The last opset that added bf16 to the common ops. Later ones load in fewer runtimes.
constexpr int kHighestRaise = 22;

struct Exception {
  Words ops;
  std::size_t input;
  OperandType type;
};

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kExceptions = std::to_array<Exception>({
    // Only the shape or the value counts, not the type.
    {"Cast CastLike Shape Size EyeLike RandomNormalLike RandomUniformLike", 0, OperandType::any},
    // Coordinates and rates, which have types of their own.
    {"Resize GridSample Dropout OneHot", 1, OperandType::fp32},
    {"OneHot BitCast", 0, OperandType::fp32},
});
// NOLINTEND(modernize-use-designated-initializers)

std::string spelling(Container container, Dtype dtype) {
  // In the order of Container.
  constexpr std::array<std::string_view, 5> kPatterns = {
      "tensor({})", "seq(tensor({}))", "optional(tensor({}))", "optional(seq(tensor({})))", ""};
  const FormatTraits traits = traits_of(dtype);
  return std::vformat(kPatterns.at(static_cast<std::size_t>(container)),
                      std::make_format_args(traits.onnx_name));
}

OperandType usual_type(const Node& node, Side side, std::size_t index) {
  // A layer norm's statistics have the type that its `stash_type` says.
  if (side == Side::output) {
    const bool fixed =
        index == 0 ? is_any_of(node, "BitCast") : is_any_of(node, "LayerNormalization");
    return fixed ? OperandType::fp32 : OperandType::node;
  }
  for (const Exception& exception : kExceptions) {
    if (exception.input == index && is_any_of(node, exception.ops)) return exception.type;
  }
  return OperandType::node;
}

bool allows(const Node& node, const proto::OpSchema* schema, Side side, std::size_t index,
            std::string_view type) {
  // Their schemas allow 16 bits, but their attributes or their definitions stay fp32.
  if (type.empty() || in_families(node, "classical") ||
      is_any_of(node, "MeanVarianceNormalization"))
    return false;
  if (schema == nullptr) return true;
  return node.role == Role::channel ? accepts_anywhere(*schema, type)
                                    : accepts(*schema, side, index, type);
}

}  // namespace

bool type_operands(const Graph& graph, const Node& node, const proto::OpSchema* schema, Dtype dtype,
                   NodeConstraint& constraint) {
  // The first operand that goes with the node is its data. Others may be left in fp32, unless they
  // are sequences or channels: those take their types from each other without the schema saying so.
  std::optional<bool> possible;
  for (const Side side : {Side::input, Side::output}) {
    const auto& operands = side == Side::input ? node.inputs : node.outputs;
    auto& types = side == Side::input ? constraint.inputs : constraint.outputs;
    types.assign(operands.size(), OperandType::none);
    if (side == Side::output) constraint.creates = !possible && node.role != Role::input;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].value == kNone) continue;
      const Value& value = graph.values[operands[i].value];
      if (value.type != element::kFloat) continue;
      const bool allowed = allows(node, schema, side, i, spelling(value.container, dtype));
      const OperandType type = usual_type(node, side, i);
      if (type == OperandType::node && (!possible || in_families(node, "control"))) {
        possible = allowed && possible.value_or(true);
      }
      types[i] = allowed ? type : OperandType::fp32;
    }
  }
  return possible.value_or(true);
}

std::optional<int> opset_that_allows(const Graph& graph, const Node& node, int opset, Dtype dtype) {
  if (!node.op.starts_with("onnx::")) return std::nullopt;
  const std::string op(short_op(node));
  for (int later = opset + 1; later <= kHighestRaise; ++later) {
    NodeConstraint constraint;
    if (type_operands(graph, node, find_schema(op, "", later), dtype, constraint)) return later;
  }
  return std::nullopt;
}

int first_opset_with_casts(Dtype dtype) { return traits_of(dtype).first_cast_opset; }

}  // namespace mezzo::onnx
