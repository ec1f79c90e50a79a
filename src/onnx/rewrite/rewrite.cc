#include "onnx/rewrite/rewrite.h"

#include <format>

#include "core/formats.h"
#include "onnx/graph/casts.h"
#include "onnx/graph/names.h"
#include "onnx/graph/order.h"
#include "onnx/io/proto.h"
#include "onnx/io/weights.h"
#include "onnx/rewrite/split.h"

namespace mezzo::onnx {
namespace {

using proto::AttributeProto;

// Where an op's result has its type from an attribute. Some take their input's if it is absent.
void set_result_type(const Node& node, std::int32_t type) {
  if (node.proto == nullptr) return;
  const auto set = [&](const char* name) {
    reset_attribute(*node.proto, name, AttributeProto::INT).set_i(type);
  };
  if (is_any_of(node, "Cast")) set("to");
  if (is_any_of(node,
                "Bernoulli EyeLike RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
                "SequenceEmpty")) {
    set("dtype");
  }
  if (is_any_of(node, "BlackmanWindow HammingWindow HannWindow MelWeightMatrix"))
    set("output_datatype");
  if (AttributeProto* inner = find_attribute(*node.proto, "type");
      inner != nullptr && is_any_of(node, "Optional")) {
    set_element_type(*inner->mutable_tp(), type);
  }
}

class Rewriter {
 public:
  Rewriter(Model& model, const Graph& graph, const Plan& plan)
      : model_(model), graph_(graph), plan_(plan), names_(model), spellings_(graph.values.size()) {}

  std::int64_t run() && {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (graph_.nodes[id].role == Role::output) cast_output(id);
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      rewrite_inputs(id);
      rewrite_outputs(id);
      if (plan_.nodes[id].parts > 1)
        split_sum(graph_, graph_.nodes[id], plan_.nodes[id].parts, names_);
    }
    if (casts_ > 0 && opset_of(model_.proto()) == 0) set_opset(model_.proto(), "", 13);
    sort_nodes(model_);
    if (idle_casts_) simplify_casts(model_);
    return casts_;
  }

 private:
  // The names of a value's forms. Each is empty until it is needed, or differs from the value's.
  struct Spellings {
    std::string stored;
    std::string cast;
    std::string widened;
  };

  [[nodiscard]] Dtype dtype(bool low) const { return low ? plan_.dtype : Dtype::fp32; }

  std::string named_after(const std::string& name, bool low) {
    return names_.fresh(std::format("{}_{}", name, mezzo::name_of(dtype(low))));
  }

  void cast(ValueId value, const std::string& from, const std::string& to, bool low) {
    proto::GraphProto& graph = *graph_.graphs[graph_.values[value].graph].proto;
    const std::string name =
        std::format("{}_to_{}", graph_.values[value].name, mezzo::name_of(dtype(low)));
    add_cast(graph, from, to, element_type(dtype(low))).set_name(names_.fresh(name));
    ++casts_;
  }

  [[nodiscard]] const std::string& stored(ValueId value) const {
    return spellings_[value].stored.empty() ? graph_.values[value].name : spellings_[value].stored;
  }

  const std::string& as(ValueId value, bool low) {
    if (plan_.low_values[value] == low) return stored(value);
    std::string& name = spellings_[value].cast;
    if (name.empty()) {
      name = named_after(graph_.values[value].name, low);
      cast(value, stored(value), name, low);
    }
    return name;
  }

  const std::string& widened(ValueId value) {
    std::string& name = spellings_[value].widened;
    if (name.empty()) {
      name = named_after(as(value, true), false);
      cast(value, as(value, true), name, false);
    }
    return name;
  }

  void cast_output(NodeId id) {
    const ValueId value = graph_.nodes[id].inputs[0].value;
    const auto low = plan_.nodes[id].reads[0];
    Spellings& names = spellings_[value];
    if (!low || *low == plan_.low_values[value] || !names.cast.empty()) return;
    names.cast = graph_.values[value].name;
    names.stored = named_after(names.cast, !*low);
    cast(value, names.stored, names.cast, *low);
  }

  void declare(proto::ValueInfoProto* declaration, bool low) const {
    if (declaration != nullptr && low)
      set_element_type(*declaration->mutable_type(), element_type(plan_.dtype));
  }

  void rewrite_inputs(NodeId id) {
    const Node& node = graph_.nodes[id];
    const NodePlan& planned = plan_.nodes[id];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Operand& input = node.inputs[i];
      if (input.value == kNone) continue;
      const auto wanted = planned.reads[i];
      const bool low = wanted.value_or(plan_.low_values[input.value]);
      *input.name = wanted == true && !planned.low ? widened(input.value) : as(input.value, low);
      declare(input.declaration, low);
    }
  }

  void rewrite_outputs(NodeId id) {
    const Node& node = graph_.nodes[id];
    const bool low_node = plan_.nodes[id].low;
    for (const Operand& output : node.outputs) {
      if (output.value == kNone) continue;
      const bool low = plan_.low_values[output.value];
      *output.name = stored(output.value);
      if (low && !low_node) {
        *output.name = named_after(graph_.values[output.value].name, false);
        cast(output.value, *output.name, stored(output.value), true);
      }
      declare(output.declaration, low);
      for (proto::ValueInfoProto* declaration : graph_.values[output.value].declarations) {
        declaration->set_name(stored(output.value));
        declare(declaration, low);
      }
    }
    if (node.outputs.empty() || node.outputs[0].value == kNone) return;
    const ValueId result = node.outputs[0].value;
    const bool retyped = low_node && plan_.low_values[result];
    const std::int32_t type = retyped ? element_type(plan_.dtype) : graph_.values[result].type;
    const bool reads_low = input_of(graph_, node, 0) != nullptr && !plan_.nodes[id].reads[0] &&
                           plan_.low_values[node.inputs[0].value];
    if (retyped && node.tensor != nullptr) convert(model_, *node.tensor, plan_.dtype);
    if (retyped || reads_low) set_result_type(node, type);
    if (is_any_of(node, "Cast")) {
      idle_casts_ |=
          type == (reads_low ? element_type(plan_.dtype) : input_of(graph_, node, 0)->type) &&
          has_16_bits(type);
    }
  }

  Model& model_;
  const Graph& graph_;
  const Plan& plan_;
  Names names_;
  std::vector<Spellings> spellings_;
  std::int64_t casts_ = 0;
  bool idle_casts_ = false;  // One of the model's own now has the same type on both sides.
};

}  // namespace

std::int64_t rewrite(Model& model, const Graph& graph, const Plan& plan) {
  return Rewriter(model, graph, plan).run();
}

}  // namespace mezzo::onnx
