#include "tune/inputs.h"

#include <algorithm>
#include <format>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/elements.h"

namespace mezzo::onnx {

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
