#include <algorithm>
#include <format>
#include <utility>

#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "tune/data/cast_array.h"
#include "tune/data/feeds.h"
#include "tune/data/inputs.h"

namespace mezzo::onnx {
namespace {

void require_complete(const Array& array) {
  const std::int64_t count = count_of(array.shape);
  const bool text = array.type == element::kString;
  const std::size_t expected = text ? count : byte_size(array.type, count);
  const std::size_t got = text ? array.strings.size() : array.bytes.size();
  if (got == expected) return;
  throw InputError(std::format("expected {} {} for {} of shape {}, got {}", expected,
                               text ? "strings" : "bytes", element_name(array.type),
                               shape_text(array.shape), got));
}

Array conform_array(Array array, const Input& input) {
  require_complete(array);
  if (!shape_fits(input, array.shape)) {
    throw InputError(std::format("expected the shape {}, got {}", declared_shape(input),
                                 shape_text(array.shape)));
  }
  return cast_array(std::move(array), input.type);
}

void conform_arrays(Arrays& arrays, const Input& input) {
  require_feedable(input);
  if (!input.sequence && arrays.size() != 1) {
    throw InputError(std::format(R"(input "{}": expected one tensor, got a sequence of {})",
                                 input.name, arrays.size()));
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    try {
      arrays[i] = conform_array(std::move(arrays[i]), input);
    } catch (const InputError& error) {
      const std::string place = input.sequence ? std::format(", tensor {}", i) : "";
      throw InputError(std::format(R"(input "{}"{}: {})", input.name, place, error.what()));
    }
  }
}

void conform_sample(Sample& sample, std::span<const Input> inputs) {
  // A misspelt name also leaves an input missing, and the misspelling is the better clue.
  for (const auto& [name, arrays] : sample) {
    if (find_input(inputs, name) == nullptr) throw InputError(no_such_input(inputs, name));
  }
  for (const Input& input : inputs) {
    const auto found = sample.find(input.name);
    if (found == sample.end()) {
      if (input.optional || input.has_default) continue;
      require_feedable(input);
      throw InputError(std::format(R"(input "{}" is missing: expected {}{} of {}{})", input.name,
                                   input.sequence ? "a sequence of " : "", element_name(input.type),
                                   input.shape ? "shape " : "", declared_shape(input)));
    }
    if (input.optional && !input.sequence && found->second.empty()) {
      sample.erase(found);
    } else {
      conform_arrays(found->second, input);
    }
  }
}

}  // namespace

Sample conform(Sample sample, std::span<const Input> inputs, std::string_view origin) {
  try {
    conform_sample(sample, inputs);
  } catch (const InputError& error) {
    throw InputError(std::format("{}: {}", origin, error.what()));
  }
  return sample;
}

void require_same_interface(const Sample& sample, std::span<const std::string> original_outputs,
                            std::span<const Input> inputs, std::span<const std::string> outputs,
                            const std::string& model) {
  for (const std::string& name : original_outputs) {
    if (std::ranges::count(outputs, name) == 0) {
      throw InputError(std::format(R"({} is no conversion of the original: it has no output "{}")",
                                   model, name));
    }
  }
  conform(sample, inputs, model + " does not take the original's inputs");
}

}  // namespace mezzo::onnx
