#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "mezzo/dtype.h"

namespace mezzo {

// What is kept beside a weight, so that the two together have all the bits of fp32.
enum class MasterKind : std::uint8_t { none, fp32_copy, remainder };

struct FormatTraits {
  const char* name = nullptr;
  std::size_t bytes = 0;
  double largest_finite = 0;
  double smallest_normal = 0;
  double unit_roundoff = 0;  // The largest relative error of rounding a normal number to nearest.
  MasterKind master = MasterKind::none;
  std::int32_t onnx_type = 0;  // Its TensorProto.DataType.
  const char* onnx_name = nullptr;
  int first_cast_opset = 0;  // The first in which a Cast can be spelled to and from it.
};

// The table of formats. It is a switch so that a format without a row does not compile, and so
// that a GPU's code can read it. Whatever else depends on the format switches without a default.
constexpr FormatTraits traits_of(Dtype dtype) {
  using enum MasterKind;
  // NOLINTBEGIN(modernize-use-designated-initializers)
  // clang-format off
  switch (dtype) {
    case Dtype::fp32: return {"fp32", 4, 0x1.fffffep127, 0x1p-126, 0x1p-24, none,       1, "float",     7};
    case Dtype::fp16: return {"fp16", 2, 0x1.ffcp15,     0x1p-14,  0x1p-11, fp32_copy, 10, "float16",   7};
    case Dtype::bf16: return {"bf16", 2, 0x1.fep127,     0x1p-126, 0x1p-8,  remainder, 16, "bfloat16", 13};
  }
  // clang-format on
  // NOLINTEND(modernize-use-designated-initializers)
  return {};
}

inline constexpr std::array kDtypes = {Dtype::fp32, Dtype::fp16, Dtype::bf16};
static_assert(traits_of(static_cast<Dtype>(kDtypes.size())).bytes == 0, "kDtypes lacks a format");

constexpr std::string_view name_of(Dtype dtype) { return traits_of(dtype).name; }
constexpr std::size_t size_of(Dtype dtype) { return traits_of(dtype).bytes; }
constexpr double largest_finite(Dtype dtype) { return traits_of(dtype).largest_finite; }
constexpr double smallest_normal(Dtype dtype) { return traits_of(dtype).smallest_normal; }
constexpr double unit_roundoff(Dtype dtype) { return traits_of(dtype).unit_roundoff; }

constexpr double smallest_subnormal(Dtype dtype) {
  return smallest_normal(dtype) * 2 * unit_roundoff(dtype);
}

// Whether its range is narrower than fp32's. Gradients in it then need a loss scale.
constexpr bool has_narrow_range(Dtype dtype) {
  return smallest_normal(dtype) > smallest_normal(Dtype::fp32);
}

constexpr std::optional<Dtype> dtype_with_onnx_type(std::int32_t type) {
  for (const Dtype dtype : kDtypes) {
    if (traits_of(dtype).onnx_type == type) return dtype;
  }
  return std::nullopt;
}

// Accepts the usual spellings in any case: "FP16", "half", "torch.bfloat16".
std::optional<Dtype> find_dtype(std::string_view name);

// As find_dtype, but throws InputError, which names `argument`.
Dtype parse_dtype(std::string_view name, std::string_view argument);

// Throws InputError unless `dtype` is fp16 or bf16.
void require_16_bits(Dtype dtype);

}  // namespace mezzo
