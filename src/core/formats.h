#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "mezzo/dtype.h"

namespace mezzo {

// "fp32", "fp16" or "bf16".
std::string_view name_of(Dtype dtype);

// Accepts the usual spellings in any case: "FP16", "half", "torch.bfloat16".
std::optional<Dtype> find_dtype(std::string_view name);

// As find_dtype, but throws InputError, which names `argument`.
Dtype parse_dtype(std::string_view name, std::string_view argument);

// Throws InputError unless `dtype` is fp16 or bf16.
void require_16_bits(Dtype dtype);

constexpr std::size_t size_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

constexpr double largest_finite(Dtype dtype) {
  switch (dtype) {
    case Dtype::fp16:
      return 0x1.ffcp15;
    case Dtype::bf16:
      return 0x1.fep127;
    default:
      return 0x1.fffffep127;
  }
}

constexpr double smallest_normal(Dtype dtype) { return dtype == Dtype::fp16 ? 0x1p-14 : 0x1p-126; }

// The largest relative error of rounding a normal number to nearest.
constexpr double unit_roundoff(Dtype dtype) {
  switch (dtype) {
    case Dtype::fp16:
      return 0x1p-11;
    case Dtype::bf16:
      return 0x1p-8;
    default:
      return 0x1p-24;
  }
}

}  // namespace mezzo
