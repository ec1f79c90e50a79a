#include "tune/data/inputs.h"

#include <algorithm>
#include <format>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {

std::vector<Input> inputs_of(const Graph& graph) {
  std::vector<Input> inputs;
  for (const Node& node : graph.nodes) {
    if (node.role != Role::input) continue;
    const Value& value = graph.values[node.outputs[0].value];
    const Container container = value.container;
    const std::int32_t type = has_16_bits(value.type) ? element::kFloat : value.type;
    Input& input = inputs.emplace_back(Input{
        .name = value.name,
        .type = container == Container::other ? 0 : type,
        .sequence = container == Container::sequence || container == Container::optional_sequence,
        .optional = container == Container::optional || container == Container::optional_sequence,
        .has_default = node.tensor != nullptr});
    const auto declared = declared_shape(node.outputs[0]);
    if (!declared) continue;
    auto& shape = input.shape.emplace();
    for (const auto& [size, name] : *declared) {
      shape.push_back({.size = size < 0 ? std::nullopt : std::optional(size), .name = name});
    }
  }
  return inputs;
}

std::vector<std::string> outputs_of(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    if (node.role == Role::output) names.push_back(name_of(graph, node));
  }
  return names;
}

const Input* find_input(std::span<const Input> inputs, std::string_view name) {
  const auto found = std::ranges::find(inputs, name, &Input::name);
  return found == inputs.end() ? nullptr : &*found;
}

std::string no_such_input(std::span<const Input> inputs, std::string_view name) {
  std::vector<std::string> names;
  for (const Input& input : inputs) {
    // Older models list all their weights as inputs, which would bury the real ones.
    if (!input.has_default || closest(name, {&input.name, 1})) names.push_back(input.name);
  }
  return std::format(R"(the model has no input "{}"; {})", name,
                     names.empty() ? "it needs none" : suggest(name, names));
}

void require_feedable(const Input& input) {
  if (input.type == element::kString || element_bits(input.type) > 0) return;
  throw InputError(std::format(
      R"(mezzo cannot feed input "{}": it is not a tensor or a sequence of tensors of a known type)",
      input.name));
}

std::int64_t fixed_size(const Dimension& dimension) {
  return std::max<std::int64_t>(dimension.size.value_or(-1), -1);
}

bool shape_fits(const Input& input, std::span<const std::int64_t> shape) {
  const auto fits = [](const Dimension& dimension, std::int64_t size) {
    return fixed_size(dimension) < 0 || fixed_size(dimension) == size;
  };
  return !input.shape || std::ranges::equal(*input.shape, shape, fits);
}

std::string declared_shape(const Input& input) {
  if (!input.shape) return "any shape";
  std::string text;
  for (const Dimension& dimension : *input.shape) {
    if (!text.empty()) text += ", ";
    if (fixed_size(dimension) >= 0) {
      text += std::to_string(fixed_size(dimension));
    } else {
      text += dimension.name.empty() ? "?" : dimension.name;
    }
  }
  return std::format("[{}]", text);
}

}  // namespace mezzo::onnx
