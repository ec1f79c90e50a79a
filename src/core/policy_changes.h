#pragma once

// A policy file as plain data.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "mezzo/dtype.h"

namespace mezzo {

// A file says version 2 only if it has [nodes], so that the first release reads all others.
inline constexpr std::int64_t kPolicyVersion = 2;

enum class OpClass : std::uint8_t { low, fp32, mixed, follow, banned };
enum class Width : std::uint8_t { fp32, low };
enum class OnUnknown : std::uint8_t { error, warn, ignore };

// What [nodes] gives one ONNX node. With `fp32_sums` it computes in fp32 on 16-bit weights.
enum class NodeType : std::uint8_t { low, fp32_sums, fp32 };

// In the order of the enumerators.
inline constexpr std::array<std::string_view, 5> kClassNames = {"low", "fp32", "mixed", "follow",
                                                                "banned"};
inline constexpr std::array<std::string_view, 2> kWidthNames = {"fp32", "low"};
inline constexpr std::array<std::string_view, 3> kOnUnknownNames = {"error", "warn", "ignore"};
inline constexpr std::array<std::string_view, 3> kNodeTypeNames = {"low", "fp32_sums", "fp32"};

// The value of an argument or attribute. Booleans are the numbers 0 and 1.
using ArgumentValue = std::variant<double, std::string, std::vector<double>>;

struct Listing {
  OpClass op_class = OpClass::follow;
  std::string written;  // The name in the file, which may be a family.
  size_t breadth = 0;   // How many ops that name stands for; the narrower name wins.
  std::string reason;
};

using Lists = std::map<std::string, Listing, std::less<>>;

struct Rule {
  std::vector<std::string> ops;     // Qualified names or globs; none means every op.
  std::vector<std::string> scopes;  // Globs; none means everywhere.
  std::map<std::string, std::vector<ArgumentValue>> when;
  std::optional<OpClass> op_class;
  std::optional<Width> accumulate;
  std::optional<Width> output;
  std::string reason;
  std::string condition;  // `scopes` and `when` in words.
};

using NodeTypes = std::map<std::string, NodeType, std::less<>>;

struct PolicyChanges {
  Lists lists;
  std::map<Dtype, Lists> format_lists;
  std::vector<Rule> rules;
  NodeTypes nodes;
  std::optional<OnUnknown> unknown;
  std::string toml;  // The same changes in one canonical spelling.
};

// `origin` is the file that errors and reasons cite. Without one they cite no line either.
PolicyChanges read_policy(std::string_view toml, const std::string& origin);

// The text of `changes`, with `nodes` in place of its own. The names must be UTF-8.
std::string toml_with_nodes(const PolicyChanges& changes, const NodeTypes& nodes);

}  // namespace mezzo
