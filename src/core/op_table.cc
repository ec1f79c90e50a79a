#include "core/op_table.h"

#include <toml++/toml.h>
#include <algorithm>
#include <cctype>
#include <format>
#include <map>

#include "core/embedded.h"
#include "core/text.h"
#include "mezzo/error.h"

namespace mezzo {
namespace {

std::string_view bare_name(std::string_view op) {
  const size_t separator = op.rfind("::");
  return separator == std::string_view::npos ? op : op.substr(separator + 2);
}

// The same for "cumsum", "CumSum" and "cum_sum". A leading underscore marks another op.
std::string folded(std::string_view name) {
  std::string result = lowercase(name);
  if (!result.empty())
    result.erase(std::remove(result.begin() + 1, result.end(), '_'), result.end());
  return result;
}

std::vector<KnownOp> read_ops() {
  const toml::table table = toml::parse(op_table_toml());
  std::vector<KnownOp> ops;
  for (const auto& [family, node] : *table["family"].as_table()) {
    const toml::table& members = *node.as_table();
    for (const auto& [library, list] : members) {
      const toml::array* names = list.as_array();
      if (names == nullptr) continue;
      for (const toml::node& bare : *names) {
        const std::string name = std::format("{}::{}", library.str(), bare.ref<std::string>());
        ops.push_back({.name = name,
                       .family = std::string(family.str()),
                       .fixed = members["fixed"].value_or(false),
                       .replacement = table["replacement"][name].value_or("")});
      }
    }
  }
  std::ranges::sort(ops, {}, &KnownOp::name);
  return ops;
}

// A family's name hides the bare name of an op.
const std::map<std::string, std::vector<std::string>>& ops_by_short_name() {
  static const auto index = [] {
    std::map<std::string, std::vector<std::string>> families;
    std::map<std::string, std::vector<std::string>> bare;
    for (const KnownOp& op : known_ops()) {
      families[folded(op.family)].push_back(op.name);
      bare[folded(bare_name(op.name))].push_back(op.name);
    }
    families.merge(bare);
    return families;
  }();
  return index;
}

bool is_identifier(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_';
  });
}

// A library's own op, as opposed to a slip in "aten::" or "onnx::".
bool is_custom(std::string_view name) {
  const size_t separator = name.find("::");
  if (separator == std::string_view::npos || !is_identifier(name.substr(separator + 2))) {
    return false;
  }
  static const std::vector<std::string> frameworks = {"aten", "onnx"};
  const std::string library = lowercase(name.substr(0, separator));
  if (library.empty() || library == "torch" || library == "aten" || library == "onnx") return false;
  const auto near = closest(library, frameworks);
  return !near || find_op(*near + std::string(name.substr(separator))) == nullptr;
}

std::string advice_for(std::string_view name) {
  if (is_glob(name)) return "a glob belongs in the `op` of a [[rule]]";
  std::vector<std::string> candidates;
  if (name.find("::") != std::string_view::npos) {
    for (const KnownOp& op : known_ops()) candidates.push_back(op.name);
    name = name.substr(0, name.find('.', name.find("::")));  // An overload.
    if (const auto best = closest(name, candidates)) return suggest(*best, candidates);
    candidates.clear();
  }
  name = name.substr(name.find_last_of(".:") + 1);  // "torch.nn.functional.gelu"
  for (const KnownOp& op : known_ops()) candidates.push_back(op.family);
  for (const KnownOp& op : known_ops()) {
    if (!op.fixed) candidates.emplace_back(bare_name(op.name));
  }
  if (const auto best = closest(name, candidates)) return suggest(*best, candidates);
  return R"(name a family such as "matmul", or an op as "aten::mm", "onnx::Gemm" or "mylib::op")";
}

}  // namespace

const std::vector<KnownOp>& known_ops() {
  static const std::vector<KnownOp> ops = read_ops();
  return ops;
}

const KnownOp* find_op(std::string_view name) {
  const auto found = std::ranges::lower_bound(known_ops(), name, {}, &KnownOp::name);
  return found != known_ops().end() && found->name == name ? &*found : nullptr;
}

std::string canonical_op_name(std::string_view name) {
  if (name.starts_with("aten::") && name.ends_with('_') && !name.ends_with("__")) {
    name.remove_suffix(1);
  }
  return std::string(name);
}

std::vector<std::string> ops_named(std::string_view name, std::string_view place) {
  name = trim(name);
  if (const std::string op = canonical_op_name(name); find_op(op) != nullptr || is_custom(op)) {
    return {op};
  }
  if (const auto found = ops_by_short_name().find(folded(name));
      found != ops_by_short_name().end()) {
    return found->second;
  }
  throw InputError(std::format(R"(unknown op "{}"{}; {})", name, place, advice_for(name)));
}

bool op_matches(std::string_view glob, std::string_view op) {
  if (glob_matches(glob, op) || glob_matches(glob, bare_name(op))) return true;
  const KnownOp* known = find_op(op);
  return known != nullptr && glob_matches(glob, known->family);
}

}  // namespace mezzo
