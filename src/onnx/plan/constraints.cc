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
#include "onnx/plan/sums.h"

namespace mezzo::onnx {
namespace {

// A smaller table is not worth a cast.
constexpr std::int64_t kEmbeddingElements = 1 << 16;

// A smaller weight is not worth one either.
constexpr std::int64_t kWidenedElements = 1 << 10;

// A weight, as it is stored or rearranged.
bool is_large_weight(const Graph& graph, const Value& value) {
  const Node* writer = &graph.nodes[value.producer];
  while (is_any_of(*writer, "Identity Reshape Squeeze Transpose Unsqueeze"))
    writer = &graph.nodes[input_of(graph, *writer, 0)->producer];
  return writer->role == Role::weight && writer->tensor != nullptr &&
         count_of(*writer->tensor) >= kWidenedElements;
}

bool any_matches(const std::vector<std::string>& globs, std::string_view name) {
  return std::ranges::any_of(globs, [&](const auto& glob) { return glob_matches(glob, name); });
}

void keep(NodeConstraint& constraint, std::string_view reason) {
  constraint.required = RequiredType::fp32;
  constraint.reason = reason;
}

bool goes_with_node(const NodeConstraint& constraint) {
  return std::ranges::count(constraint.inputs, OperandType::node) +
             std::ranges::count(constraint.outputs, OperandType::node) >
         0;
}

class ConstraintFinder {
 public:
  ConstraintFinder(const Model& model, const Graph& graph, const ConvertOptions& options)
      : model_(model),
        graph_(graph),
        options_(options),
        fp32_constraints_(graph),
        opset_(opset_of(model)),
        castable_(opset_ == 0 || opset_ >= first_opset_with_casts(options.dtype)),
        settled_(was_converted(model)),
        scoped_(has_scopes(options.policy)),
        constraints_{.dtype = options.dtype, .target = options.target} {}

  Constraints run() && {
    constraints_.extents = extents_of(model_, graph_);
    const Intervals intervals =
        constrain_by_magnitude(graph_, constraints_.extents, options_.dtype, fp32_constraints_);
    constrain_by_idiom(graph_, fp32_constraints_);
    constrain_by_magnification(
        graph_, intervals, options_.dtype, [&](const Node& port) { return asks_for_low(port); },
        fp32_constraints_);
    constraints_.groups = find_same_type_groups(graph_);
    constraints_.nodes.reserve(graph_.nodes.size());
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id)
      constraints_.nodes.push_back(constraint_of(id));
    require_matches();
    warn();
    return std::move(constraints_);
  }

 private:
  [[nodiscard]] bool any_operand(const Node& node, const auto& wanted) const {
    const auto is = [&](const Operand& operand) {
      return operand.value != kNone && wanted(graph_.values[operand.value]);
    };
    return std::ranges::any_of(node.inputs, is) || std::ranges::any_of(node.outputs, is);
  }

  NodeConstraint constraint_of(NodeId id) {
    const Node& node = graph_.nodes[id];
    NodeConstraint constraint;
    const bool allowed = type_operands(graph_, node, node.schema, options_.dtype, constraint);
    if (node.role == Role::input || node.role == Role::output) {
      constrain_port(id, allowed, constraint);
      return constraint;
    }
    const Decision decision = decide(node);
    const bool runs = node.proto == nullptr ||
                      support_of(options_.target, graph_, node, options_.dtype) == Support::runs;
    if (!runs) std::ranges::replace(constraint.inputs, OperandType::any, OperandType::fp32);
    const Fp32Constraint& fp32 = fp32_constraints_[id];
    const bool low = decision.op_class == OpClass::low;
    const bool overruled = low && (fp32.strength == Strength::soft ||
                                   (fp32.strength == Strength::firm && decision.scoped));
    if (const auto reason = obstacle(node, decision, constraint)) {
      keep(constraint, *reason);
    } else if (decision.op_class == OpClass::fp32) {
      keep(constraint, decision.reason);
      round_outputs(node, decision, fp32, constraint);
    } else if (fp32.strength != Strength::none && !overruled) {
      keep(constraint, fp32.reason);
    } else if (low && decision.output == Width::fp32 && castable_ && only_tensors(node)) {
      constraint = widened(std::move(constraint), decision);
    } else if (!runs) {
      constrain_missing_kernel(node, low && allowed && castable_, constraint);
    } else if (!allowed || !castable_) {
      constrain_opset(node, low && !constraint.creates, constraint);
    } else {
      constrain_by_class(node, decision, constraint);
      constrain_sum(node, decision, constraint);
      round_outputs(node, decision, fp32, constraint);
    }
    return constraint;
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
    if (decision.accumulate == Width::low) asks_for_low_sums_ = true;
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
                                                         const NodeConstraint& constraint) const {
    if (decision.unknown) return "mezzo does not know its op";
    if (settled_ && !constraint.creates) return "an earlier conversion left it so";
    if (in_families(node, "quantize")) return "quantization scales must stay as they are";
    if (constraint.creates) {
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

  static NodeConstraint widened(NodeConstraint constraint, const Decision& decision) {
    // Only its casts see 16 bits, so the op's schema has no say about its data.
    if (!goes_with_node(constraint))
      std::ranges::replace(constraint.inputs, OperandType::fp32, OperandType::node);
    std::ranges::replace(constraint.outputs, OperandType::node, OperandType::fp32);
    constraint.required = RequiredType::low;
    constraint.reason = decision.reason;
    constraint.widens = true;
    constraint.creates = false;
    return constraint;
  }

  void round_outputs(const Node& node, const Decision& decision, const Fp32Constraint& fp32,
                     NodeConstraint& constraint) const {
    if (decision.output != Width::low || decision.op_class == OpClass::low || constraint.creates ||
        !castable_ || !only_tensors(node) || fp32.strength > Strength::soft ||
        constraint.outputs.empty() || constraint.outputs[0] == OperandType::none) {
      return;
    }
    constraint.outputs[0] = OperandType::low;
  }

  void constrain_opset(const Node& node, bool wanted, NodeConstraint& constraint) {
    const auto later = node.proto == nullptr
                           ? std::nullopt
                           : opset_that_allows(graph_, node, opset_, options_.dtype);
    keep(constraint, later || !castable_ ? "its op takes this type only in a later opset"
                                         : "its op does not take this type");
    if (!wanted || !later) return;
    constraints_.wanted_opset =
        std::max({constraints_.wanted_opset, *later, first_opset_with_casts(options_.dtype)});
  }

  void constrain_by_class(const Node& node, const Decision& decision,
                          NodeConstraint& constraint) const {
    if (constraint.creates) return;
    if (decision.op_class == OpClass::low || decision.output == Width::fp32) {
      constraint.required =
          decision.op_class == OpClass::low ? RequiredType::low : RequiredType::fp32;
      constraint.reason = decision.reason;
    } else if (is_any_of(node, "Gather") && is_embedding(*input_of(graph_, node, 0))) {
      constraint.required = RequiredType::low;
      constraint.reason = "it reads an embedding table, which 16 bits halve";
    }
  }

  void constrain_missing_kernel(const Node& node, bool wanted, NodeConstraint& constraint) const {
    constexpr std::string_view kReason = "the target has no 16-bit kernel for it";
    keep(constraint, kReason);
    if (wanted && traits_of(options_.target).widening == Widening::weights)
      sum_in_fp32(graph_, node, options_.target, kReason, constraint);
  }

  void constrain_sum(const Node& node, const Decision& decision, NodeConstraint& constraint) {
    if (loses_digits(options_.target, node, options_.dtype) &&
        constraint.required != RequiredType::low && constraint.required != RequiredType::fp32) {
      keep(constraint, "the target's 16-bit kernel loses the digits of small results");
    }
    const auto summation = narrow_sum_of(options_.target, node, options_.dtype);
    if (!summation || constraint.required == RequiredType::fp32) return;
    if (decision.accumulate == Width::low) {
      has_low_sums_ = true;
    } else if (decision.accumulate == Width::fp32) {
      sum_in_fp32(graph_, node, options_.target, decision.reason, constraint);
    } else if (const auto parts = parts_for_safety(graph_, node, *summation, opset_)) {
      constraint.parts = *parts;
    } else {
      sum_in_fp32(graph_, node, options_.target,
                  "the target would sum it in 16 bits, and the sum may be too long for that",
                  constraint);
    }
  }

  [[nodiscard]] bool asks_for_low(const Node& port) const {
    const std::string name = name_of(graph_, port);
    return any_matches(options_.low_io, name) && !any_matches(options_.keep_io, name);
  }

  [[nodiscard]] bool is_embedding(const Value& table) const {
    return graph_.nodes[table.producer].role == Role::weight && table.shape &&
           table.shape->size() == 2 && count_of(*table.shape) >= kEmbeddingElements;
  }

  void constrain_port(NodeId id, bool allowed, NodeConstraint& constraint) {
    const Node& node = graph_.nodes[id];
    const std::string name = name_of(graph_, node);
    ports_.push_back(name);
    keep(constraint, "inputs and outputs keep their types");
    if (!asks_for_low(node)) {
      if (node.tensor != nullptr && goes_with_node(constraint)) ++default_inputs_;
      return;
    }
    if (!castable_)
      constraints_.wanted_opset =
          std::max(constraints_.wanted_opset, first_opset_with_casts(options_.dtype));
    // The caller's word counts against guesses, but a default is never clamped.
    if (!allowed || !castable_ ||
        (node.tensor != nullptr && fp32_constraints_[id].strength == Strength::hard)) {
      constraints_.warnings.push_back(
          std::format(R"("{}" cannot have 16 bits, and keeps its type)", name));
      return;
    }
    constraint.required = RequiredType::low;
    constraint.reason = "it was asked for in 16 bits";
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
    auto& warnings = constraints_.warnings;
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
    if (asks_for_low_sums_ && !has_low_sums_) {
      warnings.push_back(std::format(
          R"(accumulate = "low" is unused: the {} target sums none of those nodes in 16 bits)",
          traits_of(options_.target).name));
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
  Fp32Constraints fp32_constraints_;
  int opset_;
  bool castable_;
  bool settled_;
  bool scoped_;
  Constraints constraints_;
  std::map<std::string, OpPolicy, std::less<>> policies_;
  std::set<std::string_view> deciding_;
  std::set<std::string> unknown_;
  std::vector<std::string> ports_;
  int default_inputs_ = 0;
  bool asks_for_low_sums_ = false;
  bool has_low_sums_ = false;
};

}  // namespace

void sum_in_fp32(const Graph& graph, const Node& node, Target target, std::string_view reason,
                 NodeConstraint& constraint) {
  keep(constraint, reason);
  const Widening widening = traits_of(target).widening;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    OperandType& type = constraint.inputs[i];
    if (type != OperandType::node || widening == Widening::whole) continue;
    if (widening == Widening::operands && is_product(node)) {
      type = OperandType::low;
    } else if (is_large_weight(graph, *input_of(graph, node, i))) {
      type = OperandType::stored;
    }
  }
}

Constraints find_constraints(const Model& model, const Graph& graph,
                             const ConvertOptions& options) {
  require_16_bits(options.dtype);
  if (options.dtype == Dtype::bf16 && !traits_of(options.target).has_bf16) {
    throw InputError(
        std::format("the {} target has no bf16; use fp16", traits_of(options.target).name));
  }
  return ConstraintFinder(model, graph, options).run();
}

}  // namespace mezzo::onnx
