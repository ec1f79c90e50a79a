#include "tune/data/test_data.h"

#include <onnx/onnx-data.pb.h>

#include <algorithm>
#include <format>
#include <optional>
#include <utility>

#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "tune/data/inputs.h"

namespace mezzo::onnx {
namespace {

using ::onnx::OptionalProto;
using ::onnx::SequenceProto;
using ::onnx::TensorProto;

// The lowest `width` bytes of each value.
template <typename Values>
std::string pack(const Values& values, std::size_t width = sizeof(typename Values::value_type)) {
  std::string bytes;
  bytes.reserve(values.size() * width);
  for (const auto& value : values) bytes.append(reinterpret_cast<const char*>(&value), width);
  return bytes;
}

std::string typed_data(const TensorProto& tensor) {
  switch (tensor.data_type()) {
    case element::kFloat:
    case element::kComplex64:
      return pack(tensor.float_data());
    case element::kDouble:
    case element::kComplex128:
      return pack(tensor.double_data());
    case element::kInt64:
      return pack(tensor.int64_data());
    case element::kUint32:
    case element::kUint64:
      return pack(tensor.uint64_data(), byte_size(tensor.data_type(), 1));
    default:
      // Each number is an element's bits, or a whole byte of packed elements.
      return pack(tensor.int32_data(), byte_size(tensor.data_type(), 1));
  }
}

// Whether the amount of data suits the shape is left to `conform`.
Array to_array(const TensorProto& tensor) {
  if (tensor.data_location() == TensorProto::EXTERNAL || tensor.has_segment()) {
    throw InputError("expected a whole TensorProto, with its data inside it");
  }
  Array array{.type = tensor.data_type(), .shape = {tensor.dims().begin(), tensor.dims().end()}};
  if (array.type == element::kString) {
    array.strings.assign(tensor.string_data().begin(), tensor.string_data().end());
  } else if (element_bits(array.type) == 0) {
    throw InputError(std::format("the tensor's type is unknown ({})", element_name(array.type)));
  } else {
    array.bytes = tensor.raw_data().empty() ? typed_data(tensor) : tensor.raw_data();
  }
  return array;
}

Arrays to_arrays(const SequenceProto& sequence) {
  if (sequence.elem_type() > SequenceProto::TENSOR) {
    throw InputError("expected a sequence of tensors");
  }
  Arrays arrays;
  for (const TensorProto& tensor : sequence.tensor_values()) arrays.push_back(to_array(tensor));
  return arrays;
}

[[noreturn]] void refuse(std::string_view expected, const Input& input) {
  throw InputError(std::format(R"(expected {} for input "{}"; the file is damaged or holds )"
                               "something else",
                               expected, input.name));
}

// A TensorProto parses as either of these too, but leaves fields that they do not know.
template <typename Container>
Container parse_container(const std::string& contents, std::string_view what, const Input& input) {
  Container container;
  if (!container.ParseFromString(contents) || !container.unknown_fields().empty()) {
    refuse(what, input);
  }
  return container;
}

std::optional<Arrays> parse_optional(const std::string& contents, const Input& input) {
  const auto optional = parse_container<OptionalProto>(contents, "an OptionalProto", input);
  if (input.sequence && optional.has_sequence_value()) return to_arrays(optional.sequence_value());
  if (!input.sequence && optional.has_tensor_value()) {
    return Arrays{to_array(optional.tensor_value())};
  }
  if (optional.has_tensor_value() || optional.has_sequence_value() || optional.has_map_value() ||
      optional.has_sparse_tensor_value() || optional.has_optional_value()) {
    refuse(input.sequence ? "an optional sequence" : "an optional tensor", input);
  }
  return std::nullopt;
}

const Input& nth_input(std::span<const Input> inputs, std::size_t n) {
  std::size_t count = 0;
  for (const Input& input : inputs) {
    if (!input.has_default && count++ == n) return input;
  }
  throw InputError(std::format("there is no input number {}: the model takes {}", n, count));
}

}  // namespace

void add_test_input(Sample& sample, const std::string& contents, std::size_t n,
                    std::span<const Input> inputs) {
  // The other messages have no field with the number of a tensor's name, so they name no input.
  TensorProto tensor;
  const bool parsed = tensor.ParseFromString(contents);
  const Input* named = parsed ? find_input(inputs, tensor.name()) : nullptr;
  const Input& input = named != nullptr ? *named : nth_input(inputs, n);
  require_feedable(input);

  std::optional<Arrays> arrays;
  if (input.optional && (named == nullptr || input.sequence)) {
    arrays = parse_optional(contents, input);
  } else if (input.sequence) {
    arrays = to_arrays(parse_container<SequenceProto>(contents, "a SequenceProto", input));
  } else if (parsed) {
    arrays.emplace().push_back(to_array(tensor));
  } else {
    refuse("a TensorProto", input);
  }
  if (arrays && !sample.emplace(input.name, std::move(*arrays)).second) {
    throw InputError(std::format(R"(an earlier file already gave input "{}")", input.name));
  }
}

}  // namespace mezzo::onnx
