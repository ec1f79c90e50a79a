#include "onnx/rewrite/restore.h"

#include <array>
#include <format>
#include <set>

#include "onnx/graph/casts.h"
#include "onnx/graph/names.h"
#include "onnx/graph/order.h"
#include "onnx/graph/prepare.h"
#include "onnx/io/proto.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {
namespace {

using proto::TensorProto;

constexpr auto kTypeAttributes =
    std::to_array<std::string_view>({"dtype", "output_datatype", "output_dtype", "precision",
                                     "softmax_precision", "stash_type", "to"});

void widen(proto::TypeProto& type) {
  if (has_16_bits(element_type(type))) set_element_type(type, TensorProto::FLOAT);
}

struct Bridge {
  proto::GraphProto* graph;
  Operand operand;
  bool input;
  std::int32_t type;
};

// A BitCast reads or writes the 16 bits themselves, so it needs casts that widening would not
// spare.
std::vector<Bridge> bridges_of(Model& model) {
  bool any = false;
  for_each_graph(*model.proto().mutable_graph(), [&](const proto::GraphProto& graph) {
    any |=
        std::ranges::any_of(graph.node(), [](const auto& node) { return is_op(node, "BitCast"); });
  });
  std::vector<Bridge> bridges;
  const Graph graph = any ? index(model) : Graph();
  for (const Node& node : graph.nodes) {
    if (!is_any_of(node, "BitCast")) continue;
    for (const bool input : {true, false}) {
      const Operand& operand = input ? node.inputs[0] : node.outputs[0];
      if (operand.value == kNone || !has_16_bits(graph.values[operand.value].type)) continue;
      bridges.push_back({.graph = graph.graphs[node.graph].proto,
                         .operand = operand,
                         .input = input,
                         .type = graph.values[operand.value].type});
    }
  }
  return bridges;
}

}  // namespace

bool names_a_type(std::string_view attribute) {
  return std::ranges::count(kTypeAttributes, attribute) > 0;
}

void widen(Model& model, proto::NodeProto& node) {
  if (is_op(node, "BitCast") || (!node.domain().empty() && node.domain() != "com.microsoft"))
    return;
  for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_t()) convert(model, *attribute.mutable_t(), Dtype::fp32);
    if (attribute.has_tp()) widen(*attribute.mutable_tp());
    if (attribute.has_sparse_tensor()) {
      convert(model, *attribute.mutable_sparse_tensor()->mutable_values(), Dtype::fp32);
    }
    if (names_a_type(attribute.name()) && has_16_bits(static_cast<std::int32_t>(attribute.i()))) {
      attribute.set_i(TensorProto::FLOAT);
    }
  }
}

void widen(Model& model) {
  const std::vector<Bridge> bridges = bridges_of(model);
  for_each_graph(*model.proto().mutable_graph(), [&](proto::GraphProto& graph) {
    for (auto* values :
         {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()}) {
      for (proto::ValueInfoProto& value : *values) {
        if (value.has_type()) widen(*value.mutable_type());
      }
    }
    for (TensorProto& dense : *graph.mutable_initializer()) convert(model, dense, Dtype::fp32);
    for (auto& sparse : *graph.mutable_sparse_initializer())
      convert(model, *sparse.mutable_values(), Dtype::fp32);
    for (proto::NodeProto& node : *graph.mutable_node()) widen(model, node);
  });
  if (bridges.empty()) return;
  Names names(model);
  for (const Bridge& bridge : bridges) {
    const std::string wide = *bridge.operand.name;
    const std::string& narrow = *bridge.operand.name = names.fresh(wide + "_bits");
    add_cast(*bridge.graph, bridge.input ? wide : narrow, bridge.input ? narrow : wide,
             bridge.input ? bridge.type : TensorProto::FLOAT);
  }
  sort_nodes(model);
}

void restore(Model& model) {
  normalize(model);
  widen(model);
  unset_converted(model);
  std::set<std::string> unknown;
  for (const Node& node : simplify_casts(model).nodes) {
    if (node.proto != nullptr && node.family.empty()) unknown.insert(node.op);
  }
  for (const std::string& op : unknown) {
    model.warnings.push_back(std::format(
        R"(unknown op "{}" gets fp32 wherever it had 16 bits; check that it takes that)", op));
  }
  check_result(model);
}

}  // namespace mezzo::onnx
