#include "onnx/plan/sizes.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace mezzo::onnx {
namespace {

constexpr double kOpenSize = 32;
constexpr double kTripsOfALoop = 8;

double elements_of(const Operand& operand, const std::vector<double>& elements) {
  return operand.value == kNone ? 0 : elements[operand.value];
}

double largest(const std::vector<Operand>& operands, const std::vector<double>& elements) {
  double most = 0;
  for (const Operand& operand : operands) most = std::max(most, elements_of(operand, elements));
  return most;
}

double estimate(const Node& node, const Value& value, const std::vector<double>& elements) {
  const bool open = !value.shape || std::ranges::count(*value.shape, -1) > 0;
  // Inference loses sizes at each dynamic Reshape, and two guesses for one size would disagree.
  if (open && is_any_of(node, "Reshape Flatten Squeeze Unsqueeze Transpose Identity Cast")) {
    return elements_of(node.inputs[0], elements);
  }
  if (open && in_families(node, "arithmetic activation sigmoid erf exp log pow softmax dropout")) {
    return largest(node.inputs, elements);
  }
  if (!value.shape) return std::max(kOpenSize, largest(node.inputs, elements));
  double count = 1;
  for (const std::int64_t size : *value.shape) {
    count *= size < 0 ? kOpenSize : static_cast<double>(size);
  }
  return count;
}

// Counts from the end if `axis` is negative. 0 if the size is not known.
double size_at(const Value* value, std::ptrdiff_t axis) {
  if (value == nullptr || !value->shape) return 0;
  if (axis < 0) axis += std::ssize(*value->shape);
  if (axis < 0 || axis >= std::ssize(*value->shape)) return 0;
  return std::max(0.0, static_cast<double>((*value->shape)[axis]));
}

// One multiplication for each combination of the indices. Nothing unless the ranks are known.
std::optional<double> einsum_work(const Graph& graph, const Node& node) {
  const ArgumentValue equation = attribute_of(node, "equation").value_or(std::string());
  std::map<char, double> sizes;
  std::size_t input = 0;
  std::size_t axis = 0;
  for (const char index : std::get<std::string>(equation)) {
    if (index == '-') break;
    if (index == ',') ++input, axis = 0;
    if (index == ',' || index == ' ') continue;
    const Value* operand = input_of(graph, node, input);
    if (index == '.' || operand == nullptr || !operand->shape) return std::nullopt;
    sizes[index] = std::max(sizes[index], size_at(operand, static_cast<std::ptrdiff_t>(axis++)));
  }
  double work = 1;
  for (const auto& [index, size] : sizes) work *= size > 0 ? size : kOpenSize;
  return work;
}

}  // namespace

std::vector<double> estimate_elements(const Graph& graph) {
  std::vector<double> elements(graph.values.size(), kOpenSize);
  // A loop's body comes before the channels that feed it.
  for (int pass = graph.graphs.size() > 1 ? 2 : 1; pass > 0; --pass) {
    for (const Node& node : graph.nodes) {
      for (const Operand& output : node.outputs) {
        if (output.value == kNone) continue;
        elements[output.value] = estimate(node, graph.values[output.value], elements);
      }
    }
  }
  return elements;
}

double estimate_work(const Graph& graph, const Node& node, const std::vector<double>& elements) {
  const double result = largest(node.outputs, elements);
  const double trips = estimate_trips(graph.graphs[node.graph]);
  if (!is_product(node) || node.inputs.size() < 2) {
    return trips * std::max(result, largest(node.inputs, elements));
  }
  if (const auto work = is_any_of(node, "Einsum") ? einsum_work(graph, node) : std::nullopt)
    return trips * *work;
  const Value* left = input_of(graph, node, 0);
  const Value* right = input_of(graph, node, 1);
  const double data = elements_of(node.inputs[0], elements);
  const double weights = elements_of(node.inputs[1], elements);
  if (const double depth = std::max(size_at(left, -1), size_at(right, -2));
      is_any_of(node, "MatMul") && depth > 0) {
    return trips * result * depth;
  }
  if (const double filters = size_at(right, 0); in_families(node, "conv") && filters > 0) {
    return trips * (is_any_of(node, "ConvTranspose") ? data : result) * weights / filters;
  }
  if (const double width = size_at(right, -1); in_families(node, "rnn") && width > 0) {
    return trips * data / width * (weights + elements_of(node.inputs[2], elements));
  }
  return trips * std::sqrt(data * weights * result);  // Exact for two matrices.
}

double estimate_trips(const Subgraph& graph) {
  return std::pow(kTripsOfALoop, std::min(graph.loops, 3));
}

}  // namespace mezzo::onnx
