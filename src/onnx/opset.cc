#include "onnx/opset.h"

#include <onnx/version_converter/convert.h>

#include <format>

#include "core/text.h"
#include "onnx/inference.h"
#include "onnx/prepare.h"
#include "onnx/proto.h"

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

// Takes the converter's nodes and weights. It drops or rewrites much else.
Model raised(const Model& model, int opset) {
  proto::ModelProto converted = proto::version_conversion::ConvertVersion(model.proto(), opset);
  Model result(model);
  proto::GraphProto& graph = *result.proto().mutable_graph();
  *graph.mutable_node() = converted.graph().node();
  *graph.mutable_initializer() = converted.graph().initializer();
  if (opset >= 18) for_each_graph(graph, count_split_outputs);
  set_opset(result.proto(), "", opset);
  const std::int64_t ir_version = opset >= 21 ? 10 : (opset >= 19 ? 9 : 8);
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
        "opset {}. ONNX says: {}",
        change, opset, first_line(error.what())));
    return false;
  }
  model.warnings.push_back(
      std::format("the opset is raised {}, where its ops take this type", change));
  return true;
}

}  // namespace mezzo::onnx
