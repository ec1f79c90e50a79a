#include "core/formats.h"

#include <array>
#include <format>
#include <utility>

#include "core/text.h"
#include "mezzo/error.h"

namespace mezzo {
namespace {

// Beside their own names.
constexpr auto kSpellings = std::to_array<std::pair<std::string_view, Dtype>>({
    {"float32", Dtype::fp32},
    {"f32", Dtype::fp32},
    {"float", Dtype::fp32},
    {"float16", Dtype::fp16},
    {"f16", Dtype::fp16},
    {"half", Dtype::fp16},
    {"bfloat16", Dtype::bf16},
});

}  // namespace

std::optional<Dtype> find_dtype(std::string_view name) {
  std::string plain = lowercase(trim(name));
  constexpr std::string_view kPrefix = "torch.";
  if (plain.starts_with(kPrefix)) plain.erase(0, kPrefix.size());
  for (const Dtype dtype : kDtypes) {
    if (plain == name_of(dtype)) return dtype;
  }
  for (const auto& [spelling, dtype] : kSpellings) {
    if (plain == spelling) return dtype;
  }
  return std::nullopt;
}

Dtype parse_dtype(std::string_view name, std::string_view argument) {
  if (const auto dtype = find_dtype(name)) return *dtype;
  throw InputError(
      std::format(R"(unknown {} "{}"; the types are "bf16", "fp16" and "fp32")", argument, name));
}

void require_16_bits(Dtype dtype) {
  if (size_of(dtype) == 2) return;
  throw InputError(
      R"(dtype is the 16-bit type, "bf16" or "fp16", but got fp32; for full precision use )"
      "level O0 or an fp32 region");
}

}  // namespace mezzo
