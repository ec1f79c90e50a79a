#include "onnx/graph/inference.h"

#include <onnx/shape_inference/implementation.h>

#include "core/text.h"
#include "onnx/graph/schemas.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

using proto::GraphProto;

void swap_declarations(GraphProto& a, GraphProto& b) {
  a.mutable_input()->Swap(b.mutable_input());
  a.mutable_output()->Swap(b.mutable_output());
  a.mutable_value_info()->Swap(b.mutable_value_info());
  a.mutable_sparse_initializer()->Swap(b.mutable_sparse_initializer());
}

void forget_shapes(google::protobuf::RepeatedPtrField<proto::ValueInfoProto>& values) {
  for (proto::ValueInfoProto& value : values) {
    if (value.type().has_tensor_type()) value.mutable_type()->mutable_tensor_type()->clear_shape();
  }
}

// Returns the declarations of `graph`, which is given copies for inference to write on.
GraphProto& set_declarations_aside(GraphProto& graph, Rigour rigour) {
  GraphProto& aside = *google::protobuf::Arena::Create<GraphProto>(graph.GetArena());
  *aside.mutable_input() = graph.input();
  *aside.mutable_output() = graph.output();
  *aside.mutable_value_info() = graph.value_info();
  if (rigour == Rigour::without_shapes) {
    forget_shapes(*aside.mutable_output());
    forget_shapes(*aside.mutable_value_info());
  }
  // Runtimes make a sparse initializer dense. To ONNX it has a type that no op takes.
  for (const proto::SparseTensorProto& sparse : graph.sparse_initializer()) {
    proto::ValueInfoProto& dense = *aside.add_value_info();
    dense.set_name(sparse.values().name());
    auto& type = *dense.mutable_type()->mutable_tensor_type();
    type.set_elem_type(sparse.values().data_type());
    for (const std::int64_t size : sparse.dims())
      type.mutable_shape()->add_dim()->set_dim_value(size);
  }
  swap_declarations(graph, aside);
  return aside;
}

Inference::Types types_in(const GraphProto& graph) {
  Inference::Types types;
  types.reserve(graph.value_info_size());
  for (const auto* values : {&graph.input(), &graph.output(), &graph.value_info()}) {
    for (const proto::ValueInfoProto& value : *values) {
      if (value.type().value_case() == proto::TypeProto::VALUE_NOT_SET) continue;
      types.emplace(value.name(), &value.type());
    }
  }
  return types;
}

}  // namespace

Inference infer(Model& model, Rigour rigour) {
  std::vector<std::pair<GraphProto*, GraphProto*>> graphs;
  for_each_graph(*model.proto().mutable_graph(), [&](GraphProto& graph) {
    graphs.emplace_back(&graph, &set_declarations_aside(graph, rigour));
  });
  Inference inference;
  const bool strict = rigour == Rigour::strict;
  try {
    proto::shape_inference::InferShapes(model.proto(), &schema_registry(),
                                        proto::ShapeInferenceOptions(strict, strict ? 1 : 0));
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    inference.complaint = first_line(error.what());
  }
  for (const auto& [graph, aside] : graphs) {
    swap_declarations(*graph, *aside);
    inference.types[graph] = types_in(*aside);
  }
  return inference;
}

}  // namespace mezzo::onnx
