#include "onnx/plan/constraints.h"

#include <algorithm>
#include <format>
#include <map>
#include <set>

#include "core/decision.h"
#include "core/formats.h"
#include "core/text.h"
#include "onnx/io/elements.h"
#include "onnx/io/weights.h"
#include "onnx/plan/operand_types.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {
namespace {

// A smaller table is not worth a cast.
constexpr std::int64_t kEmbeddingElements = 1 << 16;

bool any_matches(const std::vector<std::string>& globs, std::string_view name) {
  return std::ranges::any_of(globs, [&](const auto& glob) { return glob_matches(glob, name); });
}

void keep(Claim& claim, std::string_view reason) {
  claim.demand = Demand::fp32;
  claim.reason = reason;
}

bool goes_with_node(const Claim& claim) {
  return std::ranges::count(claim.inputs, Tie::node) +
             std::ranges::count(claim.outputs, Tie::node) >
         0;
}

class Claimer {
 public:
  Claimer(const Model& model, const Graph& graph, const ConvertOptions& options)
      : model_(model),
        graph_(graph),
        options_(options),
        holds_(graph),
        opset_(opset_of(model)),
        castable_(opset_ == 0 || opset_ >= first_opset_with_casts(options.dtype)),
        settled_(was_converted(model)),
        scoped_(has_scopes(options.policy)),
        claims_{.dtype = options.dtype} {}

  Claims run() && {
    claims_.extents = extents_of(model_, graph_);
    hold_by_magnitude(graph_, claims_.extents, options_.dtype, holds_);
    hold_by_idiom(graph_, holds_);
    claims_.bonds = find_bonds(graph_);
    claims_.bonds_hold = options_.target == Target::cpu;
    claims_.nodes.reserve(graph_.nodes.size());
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) claims_.nodes.push_back(claim(id));
    require_matches();
    warn();
    return std::move(claims_);
  }

 private:
  [[nodiscard]] bool any_operand(const Node& node, const auto& wanted) const {
    const auto is = [&](const Operand& operand) {
      return operand.value != kNone && wanted(graph_.values[operand.value]);
    };
    return std::ranges::any_of(node.inputs, is) || std::ranges::any_of(node.outputs, is);
  }

  Claim claim(NodeId id) {
    const Node& node = graph_.nodes[id];
    Claim claim;
    const bool allowed = tie_operands(graph_, node, node.schema, options_.dtype, claim);
    if (node.role == Role::input || node.role == Role::output) {
      claim_port(id, allowed, claim);
      return claim;
    }
    const Decision decision = decide(node);
    const bool runs =
        node.proto == nullptr || target_runs(options_.target, graph_, node, options_.dtype);
    if (!runs) std::ranges::replace(claim.inputs, Tie::any, Tie::fp32);
    const Hold& hold = holds_[id];
    const bool low = decision.op_class == OpClass::low;
    const bool overruled =
        low && (hold.grip == Grip::soft || (hold.grip == Grip::firm && decision.scoped));
    if (const auto reason = obstacle(node, decision, claim)) {
      keep(claim, *reason);
    } else if (decision.op_class == OpClass::fp32) {
      keep(claim, decision.reason);
      round_outputs(node, decision, hold, claim);
    } else if (hold.grip != Grip::none && !overruled) {
      keep(claim, hold.reason);
    } else if (low && decision.output == Width::fp32 && castable_ && only_tensors(node)) {
      claim = widened(std::move(claim), decision);
    } else if (!runs) {
      keep(claim, "the target has no 16-bit kernel for it");
    } else if (!allowed || !castable_) {
      claim_opset(node, low && !claim.creates, claim);
    } else {
      claim_by_class(node, decision, claim);
      round_outputs(node, decision, hold, claim);
    }
    return claim;
  }

  Decision decide(const Node& node) {
    if (node.op.empty()) return {};
    const OpPolicy& policy =
        policies_.try_emplace(node.op, options_.policy, node.op, options_.dtype).first->second;
    const std::vector<std::string> names =
        scoped_ ? scopes_of(graph_, node) : std::vector<std::string>();
    const std::vector<std::string_view> scopes(names.begin(), names.end());
    const Decision decision = policy.decide_among(
        scopes, [&](std::string_view name) { return attribute_of(node, name); });
    deciding_.insert(decision.reason);
    if (decision.accumulate == Width::low) accumulates_low_ = true;
    if (decision.op_class == OpClass::banned) {
      throw InputError(std::format(
          R"({}: the {} node "{}" is banned, because {}; replace it, or give it another class)",
          model_.name, short_op(node), name_of(graph_, node), as_clause(decision.reason)));
    }
    const auto may_float = [](const Value& value) {
      return value.type == element::kFloat || value.type == 0;
    };
    if (decision.unknown && any_operand(node, may_float)) unknown_.emplace(node.op);
    return decision;
  }

  // What no policy can change.
  [[nodiscard]] std::optional<std::string_view> obstacle(const Node& node, const Decision& decision,
                                                         const Claim& claim) const {
    if (decision.unknown) return "mezzo does not know its op";
    if (settled_ && !claim.creates) return "an earlier conversion left it so";
    if (in_families(node, "quantize")) return "quantization scales must stay as they are";
    if (claim.creates) {
      if (node.proto == nullptr || node.schema != nullptr) return std::nullopt;
      return "nothing would tell its op to create another type";
    }
    if (any_operand(node, [](const Value& value) { return value.type == 0; })) {
      return "the type of an operand is not known; add it to the model's value_info";
    }
    if (any_operand(node, [](const Value& value) { return has_16_bits(value.type); })) {
      return "it has 16-bit operands already";
    }
    return std::nullopt;
  }

  [[nodiscard]] bool only_tensors(const Node& node) const {
    return node.role == Role::op && !any_operand(node, [](const Value& value) {
             return value.container != Container::tensor;
           });
  }

  static Claim widened(Claim claim, const Decision& decision) {
    // Only its casts see 16 bits, so the op's schema has no say about its data.
    if (!goes_with_node(claim)) std::ranges::replace(claim.inputs, Tie::fp32, Tie::node);
    std::ranges::replace(claim.outputs, Tie::node, Tie::fp32);
    claim.demand = Demand::low;
    claim.reason = decision.reason;
    claim.widens = true;
    claim.creates = false;
    return claim;
  }

  void round_outputs(const Node& node, const Decision& decision, const Hold& hold,
                     Claim& claim) const {
    if (decision.output != Width::low || decision.op_class == OpClass::low || claim.creates ||
        !castable_ || !only_tensors(node) || hold.grip > Grip::soft || claim.outputs.empty() ||
        claim.outputs[0] == Tie::none) {
      return;
    }
    claim.outputs[0] = Tie::low;
  }

  void claim_opset(const Node& node, bool wanted, Claim& claim) {
    const auto later = node.proto == nullptr
                           ? std::nullopt
                           : opset_that_allows(graph_, node, opset_, options_.dtype);
    keep(claim, later || !castable_ ? "its op takes this type only in a later opset"
                                    : "its op does not take this type");
    if (!wanted || !later) return;
    claims_.wanted_opset =
        std::max({claims_.wanted_opset, *later, first_opset_with_casts(options_.dtype)});
  }

  void claim_by_class(const Node& node, const Decision& decision, Claim& claim) const {
    if (claim.creates) return;
    if (decision.op_class == OpClass::low || decision.output == Width::fp32) {
      claim.demand = decision.op_class == OpClass::low ? Demand::low : Demand::fp32;
      claim.reason = decision.reason;
    } else if (is_any_of(node, "Gather") && is_embedding(*input_of(graph_, node, 0))) {
      claim.demand = Demand::low;
      claim.reason = "it reads an embedding table, which 16 bits halve";
    }
  }

  [[nodiscard]] bool is_embedding(const Value& table) const {
    return graph_.nodes[table.producer].role == Role::weight && table.shape &&
           table.shape->size() == 2 && count_of(*table.shape) >= kEmbeddingElements;
  }

  void claim_port(NodeId id, bool allowed, Claim& claim) {
    const Node& node = graph_.nodes[id];
    const std::string name = name_of(graph_, node);
    ports_.push_back(name);
    keep(claim, "inputs and outputs keep their types");
    if (!any_matches(options_.low_io, name) || any_matches(options_.keep_io, name)) {
      if (node.tensor != nullptr && goes_with_node(claim)) ++default_inputs_;
      return;
    }
    if (!castable_)
      claims_.wanted_opset = std::max(claims_.wanted_opset, first_opset_with_casts(options_.dtype));
    // The caller's word counts against guesses, but a default is never clamped.
    if (!allowed || !castable_ || (node.tensor != nullptr && holds_[id].grip == Grip::hard)) {
      claims_.warnings.push_back(
          std::format(R"("{}" cannot have 16 bits, and keeps its type)", name));
      return;
    }
    claim.demand = Demand::low;
    claim.reason = "it was asked for in 16 bits";
  }

  void require_matches() const {
    for (const auto* globs : {&options_.low_io, &options_.keep_io}) {
      for (const std::string& glob : *globs) {
        if (std::ranges::any_of(ports_, [&](const auto& name) { return glob_matches(glob, name); }))
          continue;
        throw InputError(std::format(R"(no input or output of {} matches "{}"; {})", model_.name,
                                     glob, suggest(glob, ports_)));
      }
    }
  }

  void warn() {
    auto& warnings = claims_.warnings;
    for (const std::string& op : unknown_) {
      const std::string advice =
          std::format(R"(unknown op "{}"; give it a class in the policy)", op);
      if (on_unknown(options_.policy) == OnUnknown::error)
        throw InputError(model_.name + ": " + advice);
      if (on_unknown(options_.policy) == OnUnknown::warn)
        warnings.push_back(advice + ", or it stays in fp32");
    }
    for (const Rule& rule : options_.policy.changes()->rules) {
      if (rule.scopes.empty() || deciding_.contains(rule.reason)) continue;
      warnings.push_back(std::format("{} decides no node of {}", rule.reason, model_.name));
    }
    if (accumulates_low_) {
      warnings.emplace_back(
          R"(accumulate = "low" is unused: ONNX leaves the type of a sum to the runtime)");
    }
    if (settled_) {
      warnings.push_back(
          std::format("{} was converted before, so its nodes keep their types; to plan afresh, "
                      "convert the original or restore it first",
                      model_.name));
    }
    if (default_inputs_ > 0) {
      warnings.push_back(
          std::format("{} weights are also inputs, and so keep their type; export without "
                      "keep_initializers_as_inputs, or name them with --low-io",
                      default_inputs_));
    }
  }

  const Model& model_;
  const Graph& graph_;
  const ConvertOptions& options_;
  Holds holds_;
  int opset_;
  bool castable_;
  bool settled_;
  bool scoped_;
  Claims claims_;
  std::map<std::string, OpPolicy, std::less<>> policies_;
  std::set<std::string_view> deciding_;
  std::set<std::string> unknown_;
  std::vector<std::string> ports_;
  int default_inputs_ = 0;
  bool accumulates_low_ = false;
};

}  // namespace

Claims make_claims(const Model& model, const Graph& graph, const ConvertOptions& options) {
  require_16_bits(options.dtype);
  return Claimer(model, graph, options).run();
}

}  // namespace mezzo::onnx
