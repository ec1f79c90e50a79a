#include "onnx/io/elements.h"

#include <algorithm>
#include <array>
#include <format>
#include <limits>
#include <string_view>
#include <utility>

#include "mezzo/error.h"

namespace mezzo::onnx {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

enum class Kind : std::uint8_t { other, floating, integral };

struct Facts {
  std::string_view name;
  std::size_t bits = 0;
  Kind kind = Kind::other;
};

// Indexed by the type's number.
constexpr auto kFacts = std::to_array<Facts>({
    {.name = "undefined"},
    {.name = "float32", .bits = 32, .kind = Kind::floating},
    {.name = "uint8", .bits = 8, .kind = Kind::integral},
    {.name = "int8", .bits = 8, .kind = Kind::integral},
    {.name = "uint16", .bits = 16, .kind = Kind::integral},
    {.name = "int16", .bits = 16, .kind = Kind::integral},
    {.name = "int32", .bits = 32, .kind = Kind::integral},
    {.name = "int64", .bits = 64, .kind = Kind::integral},
    {.name = "string"},
    {.name = "bool", .bits = 8, .kind = Kind::integral},
    {.name = "float16", .bits = 16, .kind = Kind::floating},
    {.name = "float64", .bits = 64, .kind = Kind::floating},
    {.name = "uint32", .bits = 32, .kind = Kind::integral},
    {.name = "uint64", .bits = 64, .kind = Kind::integral},
    {.name = "complex64", .bits = 64},
    {.name = "complex128", .bits = 128},
    {.name = "bfloat16", .bits = 16, .kind = Kind::floating},
    {.name = "float8_e4m3fn", .bits = 8},
    {.name = "float8_e4m3fnuz", .bits = 8},
    {.name = "float8_e5m2", .bits = 8},
    {.name = "float8_e5m2fnuz", .bits = 8},
    {.name = "uint4", .bits = 4},
    {.name = "int4", .bits = 4},
    {.name = "float4_e2m1fn", .bits = 4},
    {.name = "float8_e8m0fnu", .bits = 8},
    {.name = "uint2", .bits = 2},
    {.name = "int2", .bits = 2},
});

Facts facts_of(std::int32_t type) {
  return type >= 0 && std::cmp_less(type, kFacts.size()) ? kFacts[type] : Facts{};
}

}  // namespace

std::string element_name(std::int32_t type) {
  const std::string_view name = facts_of(type).name;
  return name.empty() ? std::format("type {}", type) : std::string(name);
}

std::size_t element_bits(std::int32_t type) { return facts_of(type).bits; }

std::size_t byte_size(std::int32_t type, std::int64_t count) {
  const auto bits = static_cast<std::int64_t>(element_bits(type));
  if (count < 0 || (bits > 8 && count > kLargest / (bits / 8))) {
    throw InputError(std::format("cannot hold {} elements of {}", count, element_name(type)));
  }
  return (count / 8 * bits) + (((count % 8 * bits) + 7) / 8);
}

bool is_floating(std::int32_t type) { return facts_of(type).kind == Kind::floating; }

bool is_integral(std::int32_t type) { return facts_of(type).kind == Kind::integral; }

std::int64_t count_of(std::span<const std::int64_t> shape) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    throw InputError(std::format("the shape {} has a negative size", shape_text(shape)));
  }
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (count > kLargest / size) {
      throw InputError(std::format("the shape {} has too many elements", shape_text(shape)));
    }
    count *= size;
  }
  return count;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += std::format("{}{}", text.empty() ? "" : ", ", size);
  return std::format("[{}]", text);
}

}  // namespace mezzo::onnx
