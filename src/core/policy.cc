#include "mezzo/policy.h"

#include <algorithm>
#include <format>
#include <utility>
#include <vector>

#include "core/decision.h"
#include "core/files.h"
#include "core/formats.h"
#include "core/op_table.h"

namespace mezzo {
namespace {

Policy from_toml(std::string_view toml, const std::string& origin) {
  return Policy(std::make_shared<const PolicyChanges>(read_policy(toml, origin)));
}

const Policy& unchanged() {
  static const Policy policy = from_toml("", "");
  return policy;
}

std::string_view name_of(OpClass op_class) { return kClassNames.at(static_cast<size_t>(op_class)); }

std::string_view where_sums_are_low(const Decision& decision, std::string_view op, Dtype dtype) {
  const bool in_fp16 =
      dtype == Dtype::fp16 && decision.op_class != OpClass::fp32 && decision.output != Width::fp32;
  if (in_fp16 && op.starts_with("onnx::")) return "holds on the targets that sum in 16 bits";
  return in_fp16 && decision.op_class == OpClass::low
             ? "holds for cuBLAS's forward products, and is unused elsewhere"
             : "is unused, since only some kernels in fp16 can sum so";
}

std::string describe(const Decision& decision, std::string_view op, Dtype dtype) {
  std::string text(name_of(decision.op_class));
  if (decision.output) {
    text += std::format(" with {} output", kWidthNames.at(static_cast<size_t>(*decision.output)));
  }
  text += std::format(", because {}{}", decision.reason.starts_with("rule") ? "of " : "",
                      decision.reason);
  if (decision.accumulate == Width::low) {
    text += R"(; accumulate = "low" )";
    text += where_sums_are_low(decision, op, dtype);
  }
  return text;
}

// The decision, and the stronger rules that would decide in another scope or call.
std::string explain_op(const Policy& policy, const std::string& op, Dtype dtype,
                       std::string_view scope) {
  const OpPolicy op_policy(policy, op, dtype);
  const Decision decision = op_policy.decide(scope);
  std::string text = describe(decision, op, dtype);
  const KnownOp* known = find_op(op);
  if (decision.op_class == OpClass::banned && known != nullptr && !known->replacement.empty()) {
    text += "; use " + known->replacement;
  }
  for (const Rule* rule : op_policy.rules()) {
    if (rule->reason == decision.reason) break;
    if (!scope.empty() && rule->when.empty()) continue;
    text += std::format("; {} decides{}", rule->reason, rule->condition);
  }
  return text;
}

}  // namespace

Policy::Policy() : Policy(unchanged()) {}

Policy::Policy(std::shared_ptr<const PolicyChanges> changes) : changes_(std::move(changes)) {}

Policy Policy::load(const std::filesystem::path& path) {
  return from_toml(read_file(path), path.string());
}

Policy Policy::parse(std::string_view toml) { return from_toml(toml, "<string>"); }

void Policy::save(const std::filesystem::path& path) const {
  write_file_atomically(path, changes_->toml);
}

std::string Policy::explain(std::string_view op, Dtype dtype, std::string_view scope) const {
  require_16_bits(dtype);
  // The members of a family share a line where they share an explanation.
  std::vector<std::pair<std::string, std::string>> lines;
  for (const std::string& member : ops_named(op)) {
    std::string text = explain_op(*this, member, dtype, scope);
    const auto same = std::ranges::find(lines, text, &decltype(lines)::value_type::second);
    if (same == lines.end()) {
      lines.emplace_back(member, std::move(text));
    } else {
      same->first += ", " + member;
    }
  }
  if (lines.size() == 1) lines.front().first = op;
  std::string result;
  for (const auto& [ops, text] : lines) {
    result += std::format("{}{}: {}", result.empty() ? "" : "\n", ops, text);
  }
  return result;
}

bool Policy::operator==(const Policy& other) const {
  return changes_->toml == other.changes_->toml;
}

}  // namespace mezzo
