// A named dimension takes its size from the first of these that has one:
// 1. A size given for that name.
// 2. A shape given for an input that has the dimension, alone or as the one unknown of a formula.
// 3. The usual size for the first place where it stands alone, or else where it is in a formula.

#include "tune/data/synthetic_shapes.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <set>
#include <string_view>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "tune/data/inputs.h"

namespace mezzo::onnx {
namespace {

constexpr std::int64_t kMostElements = std::int64_t{1} << 31;

using Sizes = std::map<std::string, std::int64_t>;

// A sum of products, such as "past + 2*step - 1". Doubles, because they cannot overflow.
struct Term {
  double coefficient = 1;
  std::vector<std::string> names;
};
using Formula = std::vector<Term>;

bool is_number(std::string_view text) {
  return text.size() < 16 && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// What is not such a sum is one name. A minus needs spaces around it, as "batch-size" is a name.
Formula parse_formula(const std::string& text) {
  Formula one_name = {{.names = {text}}};
  if (text.find_first_of("()/") != std::string::npos) return one_name;
  Formula formula(1);
  for (std::string_view rest = text;;) {
    const std::size_t end = std::min(rest.find_first_of("+*"), rest.find(" - "));
    const std::string factor(trim(rest.substr(0, end)));
    if (factor.empty()) return one_name;
    if (is_number(factor)) {
      formula.back().coefficient *= std::stod(factor);
    } else {
      formula.back().names.push_back(factor);
    }
    if (end == std::string_view::npos) return formula;
    const bool minus = rest[end] == ' ';
    if (rest[end] != '*') formula.push_back({.coefficient = minus ? -1.0 : 1.0});
    rest.remove_prefix(end + (minus ? 3 : 1));
  }
}

std::set<std::string> names_in(const std::string& text) {
  std::set<std::string> names;
  for (const Term& term : parse_formula(text)) names.insert(term.names.begin(), term.names.end());
  return names;
}

double evaluate(const std::string& text, const Sizes& sizes) {
  if (sizes.contains(text)) return static_cast<double>(sizes.at(text));
  double sum = 0;
  for (const Term& term : parse_formula(text)) {
    double product = term.coefficient;
    for (const std::string& name : term.names) product *= static_cast<double>(sizes.at(name));
    sum += product;
  }
  return sum;
}

bool is_size(double value) { return value >= 0 && value <= static_cast<double>(kMostElements); }

// If `text` has one unknown and a whole size makes it `result`, binds that.
void solve(const std::string& text, std::int64_t result, Sizes& sizes) {
  std::set<std::string> unknown = names_in(text);
  std::erase_if(unknown, [&](const std::string& name) { return sizes.contains(name); });
  if (unknown.size() != 1) return;
  Sizes trial = sizes;
  const auto miss_at = [&](double size) {
    trial[*unknown.begin()] = static_cast<std::int64_t>(size);
    return evaluate(text, trial) - static_cast<double>(result);
  };
  const double at_zero = miss_at(0);
  const double slope = miss_at(1) - at_zero;
  if (slope != 0 && is_size(-at_zero / slope) && miss_at(-at_zero / slope) == 0) sizes = trial;
}

using Visitor = std::function<void(const Input&, std::size_t axis, const std::string& name)>;

void for_each_named(std::span<const Input> inputs, const Visitor& visit) {
  for (const Input& input : inputs) {
    if (!input.shape) continue;
    const std::vector<Dimension>& dimensions = *input.shape;
    for (std::size_t axis = 0; axis < dimensions.size(); ++axis) {
      const Dimension& dimension = dimensions[axis];
      if (fixed_size(dimension) < 0 && !dimension.name.empty()) visit(input, axis, dimension.name);
    }
  }
}

// A batch of one; and a floating input of rank 4 is most likely an image.
std::int64_t usual_size(const Input& input, std::size_t axis) {
  if (axis == 0) return 1;
  if (!is_floating(input.type) || !input.shape || input.shape->size() != 4) return 16;
  return axis == 1 ? 3 : 64;
}

[[noreturn]] void refuse_shape(std::string_view cause, std::string_view name) {
  throw InputError(std::format("{}; give a shape as in --shape {}=1x128", cause, name));
}

void require_sensible(const std::string& name, const std::vector<std::int64_t>& shape) {
  double count = 1;
  for (const std::int64_t size : shape) {
    count *= static_cast<double>(std::max<std::int64_t>(size, 1));
    if (size < 0) {
      refuse_shape(
          std::format(R"(the shape {} of "{}" has a negative size)", shape_text(shape), name),
          name);
    }
  }
  if (is_size(count)) return;
  refuse_shape(std::format(R"(the shape {} of "{}" is too large: the limit is 2^31 elements)",
                           shape_text(shape), name),
               name);
}

void check_given(std::span<const Input> inputs, const ShapesByName& given) {
  std::set<std::string> known;
  for (const Input& input : inputs) known.insert(input.name);
  for_each_named(inputs, [&](const Input&, std::size_t, const std::string& name) {
    known.insert(name);
    known.merge(names_in(name));
  });
  for (const auto& [name, shape] : given) {
    if (!known.contains(name)) {
      const std::vector<std::string> names(known.begin(), known.end());
      throw InputError(std::format(
          R"(in --shape NAME=1x128, "{}" is not the name of an input or an open dimension{})", name,
          names.empty() ? "" : "; " + suggest(name, names)));
    }
    require_sensible(name, shape);
    const Input* input = find_input(inputs, name);
    if (input == nullptr && shape.size() != 1) {
      refuse_shape(
          std::format(R"("{0}" is a dimension: expected one size, as in --shape {0}=8, got {1})",
                      name, shape_text(shape)),
          "INPUT");
    }
    if (input != nullptr && !shape_fits(*input, shape)) {
      refuse_shape(std::format(R"(input "{}": expected the shape {}, got {})", name,
                               declared_shape(*input), shape_text(shape)),
                   name);
    }
  }
}

Sizes bind_names(std::span<const Input> inputs, const ShapesByName& given) {
  Sizes sizes;
  for (const auto& [name, shape] : given) {
    if (find_input(inputs, name) == nullptr) sizes[name] = shape.front();
  }
  const auto stands_alone = [](const std::string& name) { return names_in(name).contains(name); };
  for_each_named(inputs, [&](const Input& input, std::size_t axis, const std::string& name) {
    if (given.contains(input.name) && stands_alone(name)) {
      sizes.emplace(name, given.at(input.name)[axis]);
    }
  });
  for_each_named(inputs, [&](const Input& input, std::size_t axis, const std::string& name) {
    if (given.contains(input.name) || sizes.contains(name)) {
      const std::int64_t size = sizes.contains(name) ? sizes[name] : given.at(input.name)[axis];
      sizes.erase(name);
      solve(name, size, sizes);
      sizes[name] = size;
    }
  });
  for_each_named(inputs, [&](const Input& input, std::size_t axis, const std::string& name) {
    if (stands_alone(name)) sizes.emplace(name, usual_size(input, axis));
  });
  for_each_named(inputs, [&](const Input& input, std::size_t axis, const std::string& name) {
    for (const std::string& part : names_in(name)) sizes.emplace(part, usual_size(input, axis));
  });
  return sizes;
}

std::vector<std::int64_t> shape_of(const Input& input, const Sizes& sizes) {
  if (!input.shape) {
    refuse_shape(std::format(R"(the model does not state the rank of input "{}")", input.name),
                 input.name);
  }
  std::vector<std::int64_t> shape;
  for (const Dimension& dimension : *input.shape) {
    if (fixed_size(dimension) >= 0) {
      shape.push_back(fixed_size(dimension));
    } else if (dimension.name.empty()) {
      shape.push_back(usual_size(input, shape.size()));
    } else if (const double size = evaluate(dimension.name, sizes); is_size(size)) {
      shape.push_back(static_cast<std::int64_t>(size));
    } else {
      refuse_shape(std::format(R"(dimension "{}" of input "{}" comes to {})", dimension.name,
                               input.name, size),
                   input.name);
    }
  }
  require_sensible(input.name, shape);
  return shape;
}

}  // namespace

ShapesByName choose_shapes(std::span<const Input> inputs, const ShapesByName& given) {
  check_given(inputs, given);
  const Sizes sizes = bind_names(inputs, given);
  ShapesByName shapes;
  for (const Input& input : inputs) {
    shapes[input.name] = given.contains(input.name) ? given.at(input.name) : shape_of(input, sizes);
  }
  return shapes;
}

}  // namespace mezzo::onnx
