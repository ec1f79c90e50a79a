#pragma once

// Applies a policy to one op. From the strongest claim to the weakest:
//   1. an op of a fixed family follows its inputs;
//   2. the last rule that matches;
//   3. the user's list for this format, then the user's general list;
//   4. the built-in list for this format, then the built-in general list.

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/policy_changes.h"
#include "mezzo/policy.h"

namespace mezzo {

struct Decision {
  OpClass op_class = OpClass::follow;
  std::optional<Width> accumulate;  // Without a value, fp32 wherever 16 bits could fail.
  std::optional<Width> output;      // Without a value, what the class gives.
  bool unknown = false;             // No list or rule gives the op a class.
  bool scoped = false;              // A rule that has a scope gives it.
  bool stated = false;              // The user's own policy gives it.
  std::string_view reason;          // Lives as long as the policy.
};

// The value of the named argument in the call at hand, if the op has one.
using Arguments = std::function<std::optional<ArgumentValue>(std::string_view name)>;

// What a policy says about one op in one format, ready to be asked at every call.
class OpPolicy {
 public:
  // `op` is a canonical name.
  OpPolicy(Policy policy, std::string_view op, Dtype dtype);

  // Without `arguments`, no rule with a `when` matches.
  [[nodiscard]] Decision decide(std::string_view scope, const Arguments& arguments = {}) const;

  // For an op that goes by several names, any of which a rule's scope may match.
  [[nodiscard]] Decision decide_among(std::span<const std::string_view> scopes,
                                      const Arguments& arguments) const;

  // The rules that name this op, strongest first.
  [[nodiscard]] const std::vector<const Rule*>& rules() const { return rules_; }
  [[nodiscard]] const Policy& policy() const { return policy_; }

 private:
  Policy policy_;
  Decision listed_;
  std::vector<const Rule*> rules_;
};

// A decision's reason, as it reads after "because".
std::string as_clause(std::string_view reason);

// A scope's glob covers the module that it matches and all that is inside it.
bool scope_matches(std::string_view glob, std::string_view path);

bool rule_names_op(const Rule& rule, std::string_view op);
bool has_scopes(const Policy& policy);
OnUnknown on_unknown(const Policy& policy);

}  // namespace mezzo
