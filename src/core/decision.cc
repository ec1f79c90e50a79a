#include "core/decision.h"

#include <algorithm>
#include <ranges>

#include "core/embedded.h"
#include "core/op_table.h"
#include "core/text.h"

namespace mezzo {
namespace {

const PolicyChanges& built_in() {
  static const PolicyChanges changes = read_policy(default_policy_toml(), "default.toml");
  return changes;
}

const Listing* find_listing(const PolicyChanges& changes, std::string_view op, Dtype dtype) {
  if (const auto lists = changes.format_lists.find(dtype); lists != changes.format_lists.end()) {
    if (const auto found = lists->second.find(op); found != lists->second.end()) {
      return &found->second;
    }
  }
  const auto found = changes.lists.find(op);
  return found == changes.lists.end() ? nullptr : &found->second;
}

// One number also stands for a list of it, as in `stride = 2`.
bool value_matches(const ArgumentValue& wanted, const ArgumentValue& actual) {
  const auto* number = std::get_if<double>(&wanted);
  const auto* list = std::get_if<std::vector<double>>(&actual);
  if (number == nullptr || list == nullptr) return wanted == actual;
  return !list->empty() && std::ranges::all_of(*list, [&](double item) { return item == *number; });
}

bool applies(const Rule& rule, std::span<const std::string_view> scopes,
             const Arguments& arguments) {
  const auto covers = [&](const std::string& glob) {
    return std::ranges::any_of(scopes, [&](auto scope) { return scope_matches(glob, scope); });
  };
  if (!rule.scopes.empty() && std::ranges::none_of(rule.scopes, covers)) return false;
  return std::ranges::all_of(rule.when, [&](const auto& condition) {
    const auto actual = arguments ? arguments(condition.first) : std::nullopt;
    return actual && std::ranges::any_of(condition.second, [&](const ArgumentValue& wanted) {
             return value_matches(wanted, *actual);
           });
  });
}

}  // namespace

OpPolicy::OpPolicy(Policy policy, std::string_view op, Dtype dtype) : policy_(std::move(policy)) {
  if (const KnownOp* known = find_op(op); known != nullptr && known->fixed) {
    listed_.reason = "its family is never cast";
    return;
  }
  const Listing* listing = find_listing(*policy_.changes(), op, dtype);
  listed_.stated = listing != nullptr;
  if (listing == nullptr) listing = find_listing(built_in(), op, dtype);
  listed_.unknown = listing == nullptr;
  listed_.reason = "it is in no list";
  if (listing != nullptr) {
    listed_.op_class = listing->op_class;
    listed_.reason = listing->reason;
  }
  for (const Rule& rule : std::views::reverse(policy_.changes()->rules)) {
    if (rule_names_op(rule, op)) rules_.push_back(&rule);
  }
}

Decision OpPolicy::decide(std::string_view scope, const Arguments& arguments) const {
  return decide_among({&scope, 1}, arguments);
}

Decision OpPolicy::decide_among(std::span<const std::string_view> scopes,
                                const Arguments& arguments) const {
  for (const Rule* rule : rules_) {
    if (!applies(*rule, scopes, arguments)) continue;
    return {.op_class = rule->op_class.value_or(listed_.op_class),
            .accumulate = rule->accumulate,
            .output = rule->output,
            .unknown = listed_.unknown && !rule->op_class,
            .scoped = !rule->scopes.empty() && rule->op_class,
            .stated = listed_.stated || rule->op_class,
            .reason = rule->reason};
  }
  return listed_;
}

std::string as_clause(std::string_view reason) {
  return std::string(reason) + (reason.starts_with("rule") ? " says so" : "");
}

bool scope_matches(std::string_view glob, std::string_view path) {
  while (!glob_matches(glob, path)) {
    const size_t dot = path.rfind('.');
    if (dot == std::string_view::npos) return false;
    path = path.substr(0, dot);
  }
  return true;
}

bool rule_names_op(const Rule& rule, std::string_view op) {
  return rule.ops.empty() || std::ranges::any_of(rule.ops, [&](const std::string& name) {
           return is_glob(name) ? op_matches(name, op) : name == op;
         });
}

bool has_scopes(const Policy& policy) {
  return std::ranges::any_of(policy.changes()->rules,
                             [](const Rule& rule) { return !rule.scopes.empty(); });
}

OnUnknown on_unknown(const Policy& policy) {
  return policy.changes()->unknown.value_or(built_in().unknown.value_or(OnUnknown::warn));
}

}  // namespace mezzo
