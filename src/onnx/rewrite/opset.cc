#include "onnx/rewrite/opset.h"

#include <onnx/version_converter/convert.h>

#include <format>
#include <map>

#include "core/text.h"
#include "onnx/graph/inference.h"
#include "onnx/graph/prepare.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

// The converter leaves out an attribute that Split needs from opset 18.
void count_split_outputs(proto::GraphProto& graph) {
  for (proto::NodeProto& node : *graph.mutable_node()) {
    const bool has_sizes = node.input_size() > 1 && !node.input(1).empty();
    if (!is_op(node, "Split") || has_sizes || find_attribute(node, "num_outputs") != nullptr)
      continue;
    reset_attribute(node, "num_outputs", proto::AttributeProto::INT).set_i(node.output_size());
  }
}

// These kept their names and changed their meanings, which the converter does not make up for.
void require_same_meaning(const proto::GraphProto& graph, int opset) {
  for (const proto::NodeProto& node : graph.node()) {
    const auto* coordinates = find_attribute(node, "coordinate_transformation_mode");
    if (((is_op(node, "Resize") || is_op(node, "Upsample")) && opset < 11) ||
        (coordinates != nullptr && coordinates->s() == "tf_half_pixel_for_nn") ||
        (is_op(node, "Hardmax") && opset < 13) ||
        (is_op(node, "GroupNormalization") && opset < 21)) {
      throw std::runtime_error(std::format(R"(the {} node "{}" would compute something else)",
                                           node.op_type(), name_of(node)));
    }
  }
}

// Scopes rely on it.
void copy_metadata(proto::GraphProto& from, proto::GraphProto& to) {
  std::map<std::string, const proto::NodeProto*> originals;
  for_each_graph(from, [&](const proto::GraphProto& graph) {
    for (const auto& node : graph.node()) originals.emplace(name_of(node), &node);
  });
  for_each_graph(to, [&](proto::GraphProto& graph) {
    for (proto::NodeProto& node : *graph.mutable_node()) {
      const auto original = originals.find(name_of(node));
      if (original != originals.end())
        *node.mutable_metadata_props() = original->second->metadata_props();
    }
  });
}

// Takes the converter's nodes and weights. It drops or rewrites much else.
Model raised(const Model& model, int opset) {
  Model result(model);
  proto::GraphProto& graph = *result.proto().mutable_graph();
  for_each_graph(graph, [&](const auto& each) { require_same_meaning(each, opset_of(model)); });
  proto::ModelProto converted = proto::version_conversion::ConvertVersion(model.proto(), opset);
  copy_metadata(graph, *converted.mutable_graph());
  *graph.mutable_node() = converted.graph().node();
  *graph.mutable_initializer() = converted.graph().initializer();
  if (opset >= 18) for_each_graph(graph, count_split_outputs);
  set_opset(result.proto(), "", opset);
  const std::int64_t ir_version = 8 + (opset >= 19 ? 1 : 0) + (opset >= 21 ? 1 : 0);
  result.proto().set_ir_version(std::max(result.proto().ir_version(), ir_version));
  normalize(result);
  if (const auto complaint = infer(result, Rigour::strict).complaint)
    throw std::runtime_error(*complaint);
  return result;
}

}  // namespace

bool raise_opset(Model& model, int opset) {
  const std::string change = std::format("from {} to {}", opset_of(model.proto()), opset);
  try {
    model = raised(model, opset);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    model.warnings.push_back(std::format(
        "some nodes stay in fp32 because the opset could not be raised {}; export the model for "
        "opset {}. The cause: {}",
        change, opset, first_line(error.what())));
    return false;
  }
  model.warnings.push_back(
      std::format("the opset is raised {}, where its ops take this type", change));
  return true;
}

}  // namespace mezzo::onnx
