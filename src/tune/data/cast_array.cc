#include "tune/data/cast_array.h"

#include <cmath>
#include <concepts>
#include <cstring>
#include <format>
#include <limits>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "core/formats.h"
#include "kernels/convert.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

// Values in a type that holds each of them exactly.
using Numbers =
    std::variant<std::vector<double>, std::vector<std::int64_t>, std::vector<std::uint64_t>>;

template <typename T>
std::vector<T> from_bytes(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

template <typename T>
std::string to_bytes(const std::vector<T>& values) {
  std::string bytes(values.size() * sizeof(T), '\0');
  if (!values.empty()) std::memcpy(bytes.data(), values.data(), bytes.size());
  return bytes;
}

Dtype dtype_of(std::int32_t type) { return dtype_with_onnx_type(type).value_or(Dtype::fp32); }

std::vector<float> widen(const std::vector<std::uint16_t>& halves, std::int32_t type) {
  std::vector<float> floats(halves.size());
  kernels::convert({.data = halves.data(), .size = halves.size(), .dtype = dtype_of(type)},
                   {.data = floats.data(), .size = floats.size()}, {});
  return floats;
}

std::vector<std::uint16_t> narrow(const std::vector<float>& floats, std::int32_t type) {
  std::vector<std::uint16_t> halves(floats.size());
  kernels::convert({.data = floats.data(), .size = floats.size()},
                   {.data = halves.data(), .size = halves.size(), .dtype = dtype_of(type)}, {});
  return halves;
}

template <typename Wide, typename T>
Numbers as(const std::vector<T>& values) {
  return std::vector<Wide>(values.begin(), values.end());
}

Numbers decode(const Array& array) {
  switch (array.type) {
    case element::kFloat16:
    case element::kBfloat16:
      return as<double>(widen(from_bytes<std::uint16_t>(array.bytes), array.type));
    case element::kFloat:
      return as<double>(from_bytes<float>(array.bytes));
    case element::kDouble:
      return from_bytes<double>(array.bytes);
    case element::kInt8:
      return as<std::int64_t>(from_bytes<std::int8_t>(array.bytes));
    case element::kInt16:
      return as<std::int64_t>(from_bytes<std::int16_t>(array.bytes));
    case element::kInt32:
      return as<std::int64_t>(from_bytes<std::int32_t>(array.bytes));
    case element::kInt64:
      return from_bytes<std::int64_t>(array.bytes);
    case element::kUint16:
      return as<std::uint64_t>(from_bytes<std::uint16_t>(array.bytes));
    case element::kUint32:
      return as<std::uint64_t>(from_bytes<std::uint32_t>(array.bytes));
    case element::kUint64:
      return from_bytes<std::uint64_t>(array.bytes);
    default:
      return as<std::uint64_t>(from_bytes<std::uint8_t>(array.bytes));
  }
}

template <typename To, typename From>
std::optional<To> cast_number(From value) {
  if constexpr (std::integral<From> && std::integral<To>) {
    if (!std::in_range<To>(value)) return std::nullopt;
  } else if constexpr (std::integral<To>) {
    // The largest To may have no equal in From, but the power of two above it does.
    const From above = std::ldexp(From{1}, std::numeric_limits<To>::digits);
    const auto lowest = static_cast<From>(std::numeric_limits<To>::min());
    if (value != std::trunc(value) || value < lowest || value >= above) return std::nullopt;
  } else if constexpr (std::integral<From>) {
    if (cast_number<From>(static_cast<To>(value)) != value) return std::nullopt;
  }
  return static_cast<To>(value);
}

template <typename T>
[[noreturn]] void refuse(T value) {
  throw InputError(std::format("with the value {}", value));
}

template <typename To>
std::vector<To> cast_numbers(const Numbers& numbers) {
  const auto cast_all = [](const auto& values) {
    std::vector<To> results;
    results.reserve(values.size());
    for (const auto value : values) {
      const std::optional<To> result = cast_number<To>(value);
      if (!result) refuse(value);
      results.push_back(*result);
    }
    return results;
  };
  return std::visit(cast_all, numbers);
}

std::string encode_halves(const Numbers& numbers, std::int32_t type) {
  const std::vector<float> floats = cast_numbers<float>(numbers);
  const std::vector<std::uint16_t> halves = narrow(floats, type);
  if (!std::holds_alternative<std::vector<double>>(numbers)) {
    const std::vector<float> rounded = widen(halves, type);
    for (std::size_t i = 0; i < floats.size(); ++i) {
      if (rounded[i] != floats[i]) refuse(floats[i]);
    }
  }
  return to_bytes(halves);
}

// For BOOL and the packed types, whose first element takes a byte's lowest bits.
std::string encode_small(const Numbers& numbers, std::int32_t type, int lowest, int highest) {
  const std::vector<std::int16_t> values = cast_numbers<std::int16_t>(numbers);
  const std::size_t bits = element_bits(type);
  std::vector<std::uint8_t> packed(byte_size(type, std::ssize(values)));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] < lowest || values[i] > highest) refuse(values[i]);
    packed[i * bits / 8] |= (values[i] & ((1 << bits) - 1)) << (i * bits % 8);
  }
  return to_bytes(packed);
}

std::optional<std::string> encode(const Numbers& numbers, std::int32_t type) {
  switch (type) {
      // clang-format off
    case element::kFloat16:
    case element::kBfloat16: return encode_halves(numbers, type);
    case element::kFloat:    return to_bytes(cast_numbers<float>(numbers));
    case element::kDouble:   return to_bytes(cast_numbers<double>(numbers));
    case element::kInt8:     return to_bytes(cast_numbers<std::int8_t>(numbers));
    case element::kInt16:    return to_bytes(cast_numbers<std::int16_t>(numbers));
    case element::kInt32:    return to_bytes(cast_numbers<std::int32_t>(numbers));
    case element::kInt64:    return to_bytes(cast_numbers<std::int64_t>(numbers));
    case element::kUint8:    return to_bytes(cast_numbers<std::uint8_t>(numbers));
    case element::kUint16:   return to_bytes(cast_numbers<std::uint16_t>(numbers));
    case element::kUint32:   return to_bytes(cast_numbers<std::uint32_t>(numbers));
    case element::kUint64:   return to_bytes(cast_numbers<std::uint64_t>(numbers));
    case element::kBool:     return encode_small(numbers, type, 0, 1);
    case element::kInt4:     return encode_small(numbers, type, -8, 7);
    case element::kUint4:    return encode_small(numbers, type, 0, 15);
    case element::kInt2:     return encode_small(numbers, type, -2, 1);
    case element::kUint2:    return encode_small(numbers, type, 0, 3);
    default:                 return std::nullopt;
      // clang-format on
  }
}

}  // namespace

std::vector<double> Array::numbers() const {
  if (!is_floating(type) && !is_integral(type))
    throw InputError(std::format("an array of {} has no numbers", element_name(type)));
  const auto as_doubles = [](auto values) {
    return std::vector<double>(values.begin(), values.end());
  };
  return std::visit(as_doubles, decode(*this));
}

Array cast_array(Array array, std::int32_t type) {
  if (array.type == type) return array;
  const std::string mismatch =
      std::format("expected {}, got {}", element_name(type), element_name(array.type));
  if (!is_floating(array.type) && !is_integral(array.type)) throw InputError(mismatch);
  std::optional<std::string> bytes;
  try {
    bytes = encode(decode(array), type);
  } catch (const InputError& error) {
    throw InputError(std::format("{} {}, which does not fit", mismatch, error.what()));
  }
  if (!bytes) throw InputError(mismatch);
  return {.type = type, .shape = std::move(array.shape), .bytes = std::move(*bytes)};
}

}  // namespace mezzo::onnx
