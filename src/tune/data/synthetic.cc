#include <cmath>
#include <cstring>
#include <format>
#include <optional>
#include <utility>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "tune/data/cast_array.h"
#include "tune/data/feeds.h"
#include "tune/data/inputs.h"
#include "tune/data/synthetic_shapes.h"

namespace mezzo::onnx {
namespace {

constexpr std::size_t kRandomSamples = 4;
constexpr std::size_t kSequenceLength = 2;

// SplitMix64. The standard library's distributions, and its log and cos, differ between platforms.
class Generator {
 public:
  // Seeded by name, so that an input's values do not depend on the other inputs.
  explicit Generator(std::string_view name) {
    for (const char c : name) state_ = next() + static_cast<unsigned char>(c);
  }

  std::uint8_t bit() { return next() & 1; }

  // The sum of twelve uniform numbers has variance 1 and is close to normal. It is exact in a
  // float, and the half keeps it off zero, which a model might divide by.
  float normal() {
    std::int32_t sum = 0;
    for (int draw = 0; draw < 3; ++draw) {
      const std::uint64_t bits = next();
      for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::uint16_t>(bits >> shift);
    }
    return (static_cast<float>(sum - (6 * 0xFFFF)) + 0.5F) / 0x10000;
  }

 private:
  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  std::uint64_t state_ = 0;
};

template <typename Draw>
Array generate(std::int32_t type, const std::vector<std::int64_t>& shape, Draw draw) {
  Array array{.type = type, .shape = shape};
  array.bytes.resize(byte_size(type, count_of(shape)));
  for (std::size_t at = 0; at < array.bytes.size(); at += sizeof(draw())) {
    const auto value = draw();
    std::memcpy(array.bytes.data() + at, &value, sizeof(value));
  }
  return array;
}

Array random_array(std::int32_t type, const std::vector<std::int64_t>& shape,
                   Generator& generator) {
  return cast_array(is_floating(type)
                        ? generate(element::kFloat, shape, [&] { return generator.normal(); })
                        : generate(element::kUint8, shape, [&] { return generator.bit(); }),
                    type);
}

Array filled_array(std::int32_t type, const std::vector<std::int64_t>& shape, double value) {
  return cast_array(generate(element::kDouble, shape, [&] { return value; }), type);
}

bool fits(double value, std::int32_t type) {
  try {
    const Array one = filled_array(type, {}, value);
    if (!is_floating(type) || !std::isfinite(value)) return true;
    double rounded = 0;
    std::memcpy(&rounded, cast_array(one, element::kDouble).bytes.data(), sizeof(rounded));
    return std::isfinite(rounded);
  } catch (const InputError&) {
    return false;
  }
}

void check_values(std::span<const Input> inputs, const std::map<std::string, double>& values) {
  for (const auto& [name, value] : values) {
    const Input* input = find_input(inputs, name);
    const std::string option = std::format("--value {}={}", name, value);
    if (input == nullptr) {
      throw InputError(std::format("{}: {}", option, no_such_input(inputs, name)));
    }
    require_feedable(*input);
    if (!fits(value, input->type)) {
      throw InputError(std::format("{}: the number does not fit the input's type, {}", option,
                                   element_name(input->type)));
    }
  }
}

// Nothing, for an input that is random.
std::optional<Array> constant_array(const Input& input, const std::vector<std::int64_t>& shape,
                                    const std::map<std::string, double>& values) {
  if (values.contains(input.name)) return filled_array(input.type, shape, values.at(input.name));
  const std::int64_t count = count_of(shape);
  Array array{.type = input.type, .shape = shape};
  if (input.type == element::kString) {
    array.strings.assign(count, "mezzo");
  } else if (count == 0 || (!is_floating(input.type) && !is_integral(input.type))) {
    array.bytes.resize(byte_size(input.type, count));
  } else if (input.type == element::kBool ||
             lowercase(input.name).find("mask") != std::string::npos) {
    return filled_array(input.type, shape, 1);
  } else {
    return std::nullopt;
  }
  return array;
}

}  // namespace

std::vector<Sample> synthetic_samples(std::span<const Input> inputs, const ShapesByName& shapes,
                                      const std::map<std::string, double>& values) {
  check_values(inputs, values);
  std::vector<Input> fed;
  for (const Input& input : inputs) {
    if (input.has_default && !shapes.contains(input.name) && !values.contains(input.name)) continue;
    require_feedable(input);
    fed.push_back(input);
  }
  const ShapesByName chosen = choose_shapes(fed, shapes);

  std::vector<Sample> samples(kRandomSamples);
  bool random = false;
  for (const Input& input : fed) {
    const std::vector<std::int64_t>& shape = chosen.at(input.name);
    const std::optional<Array> constant = constant_array(input, shape, values);
    random = random || !constant;
    Generator generator(input.name);
    for (Sample& sample : samples) {
      for (std::size_t i = 0; i < (input.sequence ? kSequenceLength : 1); ++i) {
        sample[input.name].push_back(constant ? *constant
                                              : random_array(input.type, shape, generator));
      }
    }
  }
  if (!random) samples.resize(1);
  return samples;
}

}  // namespace mezzo::onnx
