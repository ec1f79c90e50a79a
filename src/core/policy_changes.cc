#include "core/policy_changes.h"

#include <toml++/toml.h>
#include <algorithm>
#include <format>
#include <sstream>

#include "core/formats.h"
#include "core/op_table.h"
#include "core/text.h"
#include "mezzo/error.h"

namespace mezzo {
namespace {

// One spelling for keys and keywords: "Half" is "fp16".
std::string keyword(std::string_view typed) {
  const auto dtype = find_dtype(typed);
  return dtype ? std::string(name_of(*dtype)) : lowercase(trim(typed));
}

template <class Enum, size_t N>
std::optional<Enum> find_name(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

std::string as_toml(const toml::node& node) {
  std::ostringstream text;
  text << toml::toml_formatter(
      node, toml::format_flags::allow_unicode_strings | toml::format_flags::indent_array_elements);
  return std::move(text).str();
}

// A list, or one value standing for a list of one.
std::vector<const toml::node*> items_of(const toml::node& node) {
  if (!node.is_array()) return {&node};
  std::vector<const toml::node*> items;
  for (const toml::node& item : *node.as_array()) items.push_back(&item);
  return items;
}

class Reader {
 public:
  explicit Reader(std::string origin) : origin_(std::move(origin)) {}

  PolicyChanges read(std::string_view text) {
    const toml::table document = parse(text);
    check_version(document);
    PolicyChanges changes;
    for (const auto& [key, node] : entries_of(document)) {
      if (key == "unknown") {
        changes.unknown = choice<OnUnknown>(*node, key, kOnUnknownNames);
      } else if (key == "fp16" || key == "bf16") {
        changes.format_lists[parse_dtype(key, "section")] = read_section(*node, key);
      } else if (key == "rule") {
        for (const toml::node* rule : items_of(*node)) {
          changes.rules.push_back(read_rule(*rule, changes.rules.size() + 1));
        }
      } else if (key == "nodes") {
        changes.nodes = read_nodes(*node);
      } else if (key != "version" && !read_list(key, *node, key, changes.lists)) {
        fail_on_key(*node, key, "",
                    {"low", "fp32", "mixed", "follow", "banned", "unknown", "fp16", "bf16", "rule",
                     "nodes", "version"});
      }
    }
    const auto is_version = [](const auto& entry) { return entry.first == "version"; };
    toml::table canonical;
    for (const auto& entry : entries_of(document)) {
      if (is_version(entry)) continue;
      entry.second->visit([&](const auto& value) { canonical.insert(entry.first, value); });
    }
    changes.toml = std::format("version = {}\n", canonical.contains("nodes") ? kPolicyVersion : 1);
    if (!canonical.empty()) changes.toml += "\n" + as_toml(canonical) + "\n";
    return changes;
  }

 private:
  using Entries = std::vector<std::pair<std::string, const toml::node*>>;

  [[nodiscard]] std::string location(const toml::source_region& source) const {
    return origin_.empty() ? "policy" : std::format("{}:{}", origin_, source.begin.line);
  }

  [[noreturn]] void fail(const toml::node& node, std::string_view message) const {
    throw InputError(std::format("{}: {}", location(node.source()), message));
  }

  [[noreturn]] void fail_on_key(const toml::node& node, std::string_view key,
                                std::string_view place,
                                const std::vector<std::string>& allowed) const {
    const bool under_header = !place.empty() && (key == "unknown" || key == "version" ||
                                                 find_name<OpClass>(kClassNames, key));
    fail(node, std::format(R"(unknown key "{}"{}; {})", key, place,
                           under_header ? "move it above the first [header] in the file"
                                        : suggest(key, allowed)));
  }

  [[nodiscard]] toml::table parse(std::string_view text) const {
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
      throw InputError(origin_ + ":1: the file is in UTF-16; save it as UTF-8");
    }
    try {
      return toml::parse(text);
    } catch (const toml::parse_error& error) {
      throw InputError(std::format(
          R"({}: {}; a policy is TOML in UTF-8, with lines such as fp32 = ["softmax", "exp"])",
          location(error.source()), error.description()));
    }
  }

  // First of all, because a newer file may have keys that are unknown here.
  void check_version(const toml::table& document) const {
    for (const auto& [key, node] : entries_of(document)) {
      if (key != "version") continue;
      const std::int64_t version = node->value_exact<std::int64_t>().value_or(0);
      if (version < 1) fail(*node, "version must be a whole number, as in version = 1");
      if (version > kPolicyVersion) {
        fail(*node, std::format("the policy has format version {}, and this mezzo reads up to {}; "
                                "upgrade mezzo",
                                version, kPolicyVersion));
      }
    }
  }

  // In the order of the file, so that the first mistake is the one reported.
  [[nodiscard]] Entries entries_of(const toml::table& table) const {
    Entries entries;
    for (const auto& [key, node] : table) entries.emplace_back(keyword(key.str()), &node);
    std::ranges::stable_sort(entries, {},
                             [](const auto& entry) { return entry.second->source().begin.line; });
    for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
      if (std::ranges::find(entries.begin(), entry, entry->first, &Entries::value_type::first) !=
          entry) {
        fail(*entry->second,
             std::format(R"("{}" is given twice in different spellings; keep one)", entry->first));
      }
    }
    return entries;
  }

  [[nodiscard]] std::string exact_text_of(const toml::node& node, std::string_view key) const {
    if (!node.is_string()) {
      fail(node, std::format("{} takes names in quotes, but got {}", key, as_toml(node)));
    }
    return node.ref<std::string>();
  }

  [[nodiscard]] std::string text_of(const toml::node& node, std::string_view key) const {
    return std::string(trim(exact_text_of(node, key)));
  }

  template <class Enum, size_t N>
  [[nodiscard]] Enum choice(const toml::node& node, std::string_view key,
                            const std::array<std::string_view, N>& names) const {
    const std::string typed = text_of(node, key);
    const std::string word = keyword(typed);
    if (const auto found = find_name<Enum>(names, word)) return *found;
    const bool means_low = (word == "fp16" || word == "bf16") && find_name<Enum>(names, "low");
    fail(node, std::format(R"("{}" is not a value of {}; {})", typed, key,
                           suggest(means_low ? "low" : word,
                                   std::vector<std::string>(names.begin(), names.end()))));
  }

  [[nodiscard]] std::vector<std::string> ops_of(const toml::node& node,
                                                const std::string& place) const {
    const std::string name = text_of(node, place);
    try {
      return ops_named(name, " in " + place);
    } catch (const InputError& error) {
      fail(node, error.what());
    }
  }

  [[nodiscard]] Lists read_section(const toml::node& node, const std::string& format) const {
    if (!node.is_table()) {
      fail(node, std::format(R"({0} is a section of lists, [{0}]; ops that should run in 16 bits )"
                             "go in low = [...]",
                             format));
    }
    Lists lists;
    for (const auto& [key, list] : entries_of(*node.as_table())) {
      if (!read_list(key, *list, std::format("[{}].{}", format, key), lists)) {
        fail_on_key(*list, key, std::format(" in [{}]", format),
                    {kClassNames.begin(), kClassNames.end()});
      }
    }
    return lists;
  }

  [[nodiscard]] NodeTypes read_nodes(const toml::node& section) const {
    if (!section.is_table()) {
      fail(section, R"(nodes is a section of lists, [nodes], such as fp32 = ["/head/MatMul"])");
    }
    NodeTypes nodes;
    for (const auto& [key, list] : entries_of(*section.as_table())) {
      const auto type = find_name<NodeType>(kNodeTypeNames, key);
      if (!type) {
        fail_on_key(*list, key, " in [nodes]", {kNodeTypeNames.begin(), kNodeTypeNames.end()});
      }
      for (const toml::node* item : items_of(*list)) {
        if (nodes.emplace(exact_text_of(*item, key), *type).first->second == *type) continue;
        fail(*item, std::format("{} is in two lists of [nodes]; keep it in one", as_toml(*item)));
      }
    }
    return nodes;
  }

  // False if `key` names no list.
  bool read_list(std::string_view key, const toml::node& node, const std::string& place,
                 Lists& lists) const {
    const auto op_class = find_name<OpClass>(kClassNames, key);
    if (!op_class) return false;
    for (const toml::node* item : items_of(node)) {
      const std::vector<std::string> ops = ops_of(*item, place);
      const std::string written = text_of(*item, place);
      if (*op_class != OpClass::follow) require_castable(*item, ops);
      const Listing listing = {
          .op_class = *op_class,
          .written = written,
          .breadth = ops.size(),
          .reason = std::format(R"("{}" is in {} ({}))", written, place, location(item->source()))};
      for (const std::string& op : ops) add_listing(*item, op, listing, place, lists);
    }
    return true;
  }

  void require_castable(const toml::node& node, const std::vector<std::string>& ops) const {
    const auto is_fixed = [](const std::string& op) {
      const KnownOp* known = find_op(op);
      return known != nullptr && known->fixed;
    };
    if (!std::ranges::all_of(ops, is_fixed)) return;
    fail(node, std::format(R"({} is in the family "{}", which is never cast; name the op that )"
                           "uses its result",
                           as_toml(node), find_op(ops.front())->family));
  }

  void add_listing(const toml::node& node, const std::string& op, const Listing& listing,
                   std::string_view place, Lists& lists) const {
    const auto [found, added] = lists.emplace(op, listing);
    Listing& earlier = found->second;
    if (added || earlier.breadth < listing.breadth) return;
    if (earlier.breadth == listing.breadth && earlier.op_class != listing.op_class) {
      fail(node, std::format(R"("{}" is in {}, but {} too; keep it in one list)", listing.written,
                             place, earlier.reason));
    }
    earlier = listing;
  }

  [[nodiscard]] Rule read_rule(const toml::node& node, size_t number) const {
    if (!node.is_table()) fail(node, "a rule is a table: start each with a line [[rule]]");
    Rule rule;
    rule.reason = std::format("rule {} ({})", number, location(node.source()));
    bool has_effect = false;
    for (const auto& [key, value] : entries_of(*node.as_table())) {
      if (key == "op" || key == "scope" || key == "when") {
        read_condition(key, *value, rule);
        continue;
      }
      has_effect = true;
      if (key == "class") {
        rule.op_class = choice<OpClass>(*value, key, kClassNames);
      } else if (key == "accumulate") {
        rule.accumulate = choice<Width>(*value, key, kWidthNames);
      } else if (key == "output") {
        rule.output = choice<Width>(*value, key, kWidthNames);
      } else {
        fail_on_key(*value, key, " in a rule",
                    {"op", "scope", "when", "class", "accumulate", "output"});
      }
    }
    if (!has_effect) fail(node, R"(this rule changes nothing; add a line such as class = "fp32")");
    return rule;
  }

  void read_condition(const std::string& key, const toml::node& node, Rule& rule) const {
    if (key == "when") {
      read_when(node, rule);
      return;
    }
    if (items_of(node).empty())
      fail(node, std::format("{} is empty; leave it out to match all", key));
    for (const toml::node* item : items_of(node)) {
      const std::string name = text_of(*item, key);
      if (key == "scope") {
        rule.scopes.push_back(name);
      } else if (is_glob(name)) {
        require_match(*item, name);
        rule.ops.push_back(name);
      } else {
        const std::vector<std::string> ops = ops_of(*item, "a rule");
        require_castable(*item, ops);
        rule.ops.insert(rule.ops.end(), ops.begin(), ops.end());
      }
    }
    if (key == "scope") rule.condition += " in scope " + as_toml(node);
  }

  void require_match(const toml::node& node, const std::string& glob) const {
    const bool may_be_custom = glob.find("::") != std::string::npos &&
                               !glob.starts_with("aten::") && !glob.starts_with("onnx::");
    const auto matches = [&](const KnownOp& op) { return op_matches(glob, op.name); };
    if (may_be_custom || std::ranges::any_of(known_ops(), matches)) return;
    fail(node, std::format(R"("{0}" matches no op; check its spelling, or for ops of your own )"
                           R"(name their library, as in "mylib::*")",
                           glob));
  }

  void read_when(const toml::node& node, Rule& rule) const {
    if (!node.is_table())
      fail(node, R"(when is a table, such as when = { approximate = ["none"] })");
    for (const auto& [argument, values] : *node.as_table()) {
      std::vector<ArgumentValue>& allowed = rule.when[std::string(argument.str())];
      for (const toml::node* value : items_of(values)) allowed.push_back(read_value(*value));
      if (allowed.empty())
        fail(values, "this list is empty, so the rule never matches; add a value");
      rule.condition += std::format(" when {} is {}", argument.str(), as_toml(values));
    }
  }

  [[nodiscard]] ArgumentValue read_value(const toml::node& node) const {
    if (node.is_string()) return node.ref<std::string>();
    if (!node.is_array()) return read_number(node);
    std::vector<double> numbers;
    for (const toml::node& item : *node.as_array()) numbers.push_back(read_number(item));
    return numbers;
  }

  [[nodiscard]] double read_number(const toml::node& node) const {
    if (node.is_boolean()) return node.ref<bool>() ? 1 : 0;
    if (const auto number = node.value<double>()) return *number;
    fail(node, std::format("when compares text, numbers, booleans and lists of numbers, but got {}",
                           as_toml(node)));
  }

  std::string origin_;
};

}  // namespace

PolicyChanges read_policy(std::string_view toml, const std::string& origin) {
  return Reader(origin).read(toml);
}

std::string toml_with_nodes(const PolicyChanges& changes, const NodeTypes& nodes) {
  toml::table lists;
  for (const auto& [name, type] : nodes) {
    const auto list = lists.emplace<toml::array>(kNodeTypeNames.at(static_cast<size_t>(type)));
    list.first->second.as_array()->push_back(name);
  }
  toml::table document = toml::parse(changes.toml);
  document.erase("nodes");
  if (!nodes.empty()) document.insert("nodes", std::move(lists));
  return as_toml(document);
}

}  // namespace mezzo
