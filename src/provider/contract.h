#pragma once

// What the bf16 provider promises to the code that prepares a model for it. A bf16 node that no
// provider takes fails the load, so the two must agree.

#include <array>
#include <charconv>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "mezzo/error.h"

namespace mezzo {

inline constexpr const char* kProviderName = "MezzoExecutionProvider";

// Whether it runs a node of the standard domain, whatever its attributes and shapes. `types` are
// the TensorProto.DataTypes of the inputs that it has, and `outputs` counts those that it names.
[[gnu::visibility("default")]] bool provider_computes(std::string_view op,
                                                      std::span<const std::int32_t> types,
                                                      std::size_t outputs);

// The version of ONNX Runtime's C API that it needs, which is that of release 1.24.
inline constexpr int kProviderApiVersion = 24;

struct ProviderSupport {
  // Before 1.24.4 the runtime gives a plugin's regions the same names in every graph of a model,
  // and then refuses the second graph that has any.
  bool several_graphs = false;
};

// Throws InputError if that version of ONNX Runtime is too old.
inline ProviderSupport provider_support(const std::string& runtime_version) {
  std::array<int, 3> version = {};
  const char* next = runtime_version.data();
  const char* end = next + runtime_version.size();
  for (int& part : version) {
    next = std::from_chars(next, end, part).ptr;
    if (next != end) ++next;
  }
  if (version < std::array{1, kProviderApiVersion, 0}) {
    throw InputError("mezzo's bf16 provider needs ONNX Runtime 1.24 or later, but this is " +
                     runtime_version + "; upgrade it");
  }
  return {.several_graphs = version >= std::array{1, 24, 4}};
}

}  // namespace mezzo
