#include "onnx/graph/prepare.h"

#include <absl/container/flat_hash_set.h>
#include <format>

#include "mezzo/error.h"
#include "onnx/graph/functions.h"
#include "onnx/graph/inference.h"
#include "onnx/graph/names.h"
#include "onnx/graph/order.h"
#include "onnx/graph/schemas.h"
#include "onnx/io/proto.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {
namespace {

using proto::AttributeProto;

void require_supported(Model& model) {
  for (auto& opset : *model.proto().mutable_opset_import()) {
    if (opset.domain() == "ai.onnx") opset.set_domain("");
  }
  if (opset_of(model.proto()) > newest_opset()) {
    throw InputError(std::format(
        "{} has opset {}, and this mezzo knows opsets up to {}; export it for one of those",
        model.name, opset_of(model.proto()), newest_opset()));
  }
  if (!model.proto().training_info().empty()) {
    throw InputError(
        std::format("{} holds training graphs, which mezzo cannot convert; clear its training_info",
                    model.name));
  }
}

// Before IR version 4 every initializer had to be listed as an input, though none could be fed.
void unlist_initializers(proto::GraphProto& graph) {
  absl::flat_hash_set<std::string_view> weights;
  for (const auto& weight : graph.initializer()) weights.insert(weight.name());
  google::protobuf::erase_if(*graph.mutable_input(),
                             [&](const auto& input) { return weights.contains(input.name()); });
}

void spell_out_defaults(proto::NodeProto& node) {
  // Without its axes, it fails ONNX's inference.
  if (is_op(node, "MeanVarianceNormalization") && node.attribute().empty()) {
    AttributeProto& axes = reset_attribute(node, "axes", AttributeProto::INTS);
    for (const int axis : {0, 2, 3}) axes.add_ints(axis);
  }
  if (is_op(node, "ConstantOfShape") && node.attribute().empty()) {
    proto::TensorProto& zero = *reset_attribute(node, "value", AttributeProto::TENSOR).mutable_t();
    zero.set_data_type(proto::TensorProto::FLOAT);
    zero.add_dims(1);
    zero.add_float_data(0);
  }
}

void spell_as_tensor(proto::NodeProto& node) {
  if (!is_op(node, "Constant") || node.attribute_size() != 1) return;
  const AttributeProto& old = node.attribute(0);
  const bool floating = old.name().starts_with("value_float");
  if (!floating && !old.name().starts_with("value_int")) return;
  proto::TensorProto tensor;
  tensor.set_data_type(floating ? proto::TensorProto::FLOAT : proto::TensorProto::INT64);
  if (old.name().ends_with('s')) {
    tensor.add_dims(floating ? old.floats_size() : old.ints_size());
    *tensor.mutable_float_data() = old.floats();
    *tensor.mutable_int64_data() = old.ints();
  } else if (floating) {
    tensor.add_float_data(old.f());
  } else {
    tensor.add_int64_data(old.i());
  }
  node.clear_attribute();
  *reset_attribute(node, "value", AttributeProto::TENSOR).mutable_t() = tensor;
}

// ONNX Runtime refuses a graph in which two nodes have one name.
void rename_namesakes(Model& model) {
  std::optional<Names> names;
  for_each_graph(*model.proto().mutable_graph(), [&](proto::GraphProto& graph) {
    absl::flat_hash_set<std::string_view> seen(graph.node_size());
    for (proto::NodeProto& node : *graph.mutable_node()) {
      if (node.name().empty() || seen.insert(node.name()).second) continue;
      if (!names) names.emplace(model);
      node.set_name(names->fresh(node.name()));
    }
  });
}

}  // namespace

void normalize(Model& model) {
  require_supported(model);
  inline_functions(model);
  sort_nodes(model);
  const bool lists_initializers = model.proto().ir_version() < 4;
  if (lists_initializers) model.proto().set_ir_version(4);
  for_each_graph(*model.proto().mutable_graph(), [&](proto::GraphProto& graph) {
    if (graph.name().empty()) graph.set_name("graph");
    if (lists_initializers) unlist_initializers(graph);
    for (proto::NodeProto& node : *graph.mutable_node()) {
      if (node.domain() == "ai.onnx") node.clear_domain();
      spell_out_defaults(node);
      spell_as_tensor(node);
    }
  });
  rename_namesakes(model);
  if (const auto complaint = check_structure(model)) {
    throw InputError(std::format("{} is not a valid model: {}", model.name, *complaint));
  }
  rename_shadowing_values(model);
}

void check_result(Model& model) {
  auto complaint = check_structure(model);
  if (!complaint) {
    complaint =
        infer(model, model.strictly_valid ? Rigour::strict : Rigour::without_shapes).complaint;
  }
  if (complaint) {
    throw std::logic_error(std::format(
        "the result for {} fails ONNX's check, which is a bug in mezzo; please report it: {}",
        model.name, *complaint));
  }
}

}  // namespace mezzo::onnx
