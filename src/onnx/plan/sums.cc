#include "onnx/plan/sums.h"

#include <algorithm>
#include <span>

#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

// In roundings. A sum of this many equal terms still grows with each of them.
constexpr std::int64_t kLongestProduct = 1024;

// Shorter parts would cost more in memory traffic than fp32 does in arithmetic.
constexpr std::int64_t kPartOfProduct = 512;
constexpr std::int64_t kMostParts = 16;

// In terms. A mean of this many overflows only if they are past 4,000.
constexpr std::int64_t kLongestMean = 16;

// Each term is at most 1.
constexpr std::int64_t kLongestSoftmax = 32768;

// The first in which Slice takes its bounds as inputs, and negative axes.
constexpr int kOpsetWithSlices = 11;

// Of the axes from `first` on. A negative one counts from the end.
std::optional<std::int64_t> size_of(const Value* value, std::int64_t first,
                                    std::size_t axes = std::dynamic_extent) {
  if (value == nullptr || !value->shape) return std::nullopt;
  const std::int64_t rank = std::ssize(*value->shape);
  if (first < 0) first += rank;
  if (first < 0 || first >= rank) return std::nullopt;
  const auto sizes = std::span(*value->shape).subspan(first, axes);
  return std::ranges::min(sizes) < 0 ? std::nullopt : std::optional(count_of(sizes));
}

std::optional<std::int64_t> quotient(std::optional<std::int64_t> a, std::optional<std::int64_t> b) {
  return a && b && *b > 0 ? std::optional((*a + *b - 1) / *b) : std::nullopt;
}

std::optional<std::int64_t> length_of_transposed(const Graph& graph, const Node& node) {
  const Value* weights = input_of(graph, node, 1);
  const auto groups = static_cast<std::int64_t>(number_of(node, "group").value_or(1));
  const auto channels = quotient(size_of(weights, 0, 1), groups);
  const auto taps = quotient(size_of(weights, 2), count_of(integers_of(node, "strides")));
  return channels && taps ? std::optional(*channels * *taps) : std::nullopt;
}

}  // namespace

bool spans_later_axes(const Node& softmax) { return opset_since(softmax) < 13; }

std::optional<SumAxes> axes_of_sum(const Graph& graph, const Node& node) {
  const auto is_set = [&](const char* flag) { return number_of(node, flag).value_or(0) != 0; };
  const Value* right = input_of(graph, node, 1);
  SumAxes axes;
  if (is_any_of(node, "MatMul") && right->shape) {
    axes = {.left = -1, .right = right->shape->size() > 1 ? -2 : -1};
  } else if (is_any_of(node, "Gemm")) {
    axes = {.left = is_set("transA") ? 0 : 1, .right = is_set("transB") ? 1 : 0};
  } else if (is_any_of(node, "Conv ConvTranspose") && number_of(node, "group") == 1) {
    axes = {.left = 1, .right = is_any_of(node, "Conv") ? 1 : 0};
  } else {
    return std::nullopt;
  }
  axes.size = std::max(size_of(input_of(graph, node, 0), axes.left, 1).value_or(0),
                       size_of(right, axes.right, 1).value_or(0));
  return axes.size > 0 ? std::optional(axes) : std::nullopt;
}

std::optional<std::int64_t> length_of_sum(const Graph& graph, const Node& node) {
  const Value* data = input_of(graph, node, 0);
  if (is_any_of(node, "MatMul Gemm")) {
    if (const auto axes = axes_of_sum(graph, node)) return axes->size;
    return is_any_of(node, "MatMul") ? size_of(data, -1) : std::nullopt;
  }
  if (is_any_of(node, "com.microsoft::MatMulNBits"))
    return static_cast<std::int64_t>(number_of(node, "K").value_or(0));
  if (is_any_of(node, "Conv")) return size_of(input_of(graph, node, 1), 1);
  if (is_any_of(node, "ConvTranspose")) return length_of_transposed(graph, node);
  if (is_any_of(node, "AveragePool")) return count_of(integers_of(node, "kernel_shape"));
  if (is_any_of(node, "GlobalAveragePool")) return size_of(data, 2);
  if (is_any_of(node, "Softmax")) {
    return size_of(data, static_cast<std::int64_t>(number_of(node, "axis").value_or(-1)),
                   spans_later_axes(node) ? std::dynamic_extent : 1);
  }
  if (!short_op(node).starts_with("Reduce") || node.outputs[0].value == kNone) return std::nullopt;
  return quotient(size_of(data, 0), size_of(&graph.values[node.outputs[0].value], 0));
}

std::optional<int> parts_for_safety(const Graph& graph, const Node& node,
                                    const Summation& summation, int opset) {
  const auto length = length_of_sum(graph, node);
  if (!length) return std::nullopt;
  if (!is_product(node)) {
    const bool safe = *length <= (is_any_of(node, "Softmax") ? kLongestSoftmax : kLongestMean);
    return safe ? std::optional(1) : std::nullopt;
  }
  // A part need not have whole vectors.
  const std::int64_t roundings = *length / (summation.vectorized ? 1 : summation.step);
  if (roundings <= kLongestProduct) return 1;
  const std::int64_t parts = (roundings + kPartOfProduct - 1) / kPartOfProduct;
  const auto axes = axes_of_sum(graph, node);
  if (!axes || parts > std::min(kMostParts, axes->size) || opset < kOpsetWithSlices)
    return std::nullopt;
  return static_cast<int>(parts);
}

}  // namespace mezzo::onnx
