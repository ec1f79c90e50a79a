#pragma once

// What the bf16 provider promises to the code that prepares a model for it. A bf16 node that no
// provider takes fails the load, so the two must agree.

#include <array>
#include <charconv>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "mezzo/error.h"

namespace mezzo {

inline constexpr const char* kProviderName = "MezzoExecutionProvider";

// A node's attributes. A list of strings is one string, with spaces between them.
struct Attributes {
  using List = std::vector<std::int64_t>;
  using Value = std::variant<std::monostate, std::int64_t, float, std::string, List>;

  template <class T>
  [[nodiscard]] T get(std::string_view name, const T& otherwise) const {
    const auto found = values.find(name);
    const T* value = found == values.end() ? nullptr : std::get_if<T>(&found->second);
    return value == nullptr ? otherwise : *value;
  }
  [[nodiscard]] std::int64_t integer(std::string_view name, std::int64_t otherwise = 0) const {
    return get(name, otherwise);
  }
  [[nodiscard]] float number(std::string_view name, float otherwise = 0) const {
    return get(name, otherwise);
  }
  [[nodiscard]] std::string text(std::string_view name, const std::string& otherwise = "") const {
    return get(name, otherwise);
  }
  [[nodiscard]] List list(std::string_view name) const { return get(name, List()); }

  std::map<std::string, Value, std::less<>> values;
};

// All that decides whether the provider computes a node. Shapes never do.
struct Signature {
  // The operands' TensorProto.DataTypes.
  using Types = std::vector<std::int32_t>;
  static constexpr std::int32_t kLeftOut = -1;

  std::string op;  // "MatMul", or "com.microsoft::Gelu".
  Types inputs;
  Types outputs;
  Attributes attributes;
};

[[gnu::visibility("default")]] bool provider_computes(const Signature& signature);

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
