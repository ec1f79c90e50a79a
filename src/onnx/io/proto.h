#pragma once

// Small questions about ONNX's messages, and small changes to them.

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "onnx/io/model.h"

namespace mezzo::onnx {

const proto::AttributeProto* find_attribute(const proto::NodeProto& node, std::string_view name);
proto::AttributeProto* find_attribute(proto::NodeProto& node, std::string_view name);

// Adds the attribute, or empties the one that is there.
proto::AttributeProto& reset_attribute(proto::NodeProto& node, std::string_view name,
                                       proto::AttributeProto::AttributeType type);

bool is_op(const proto::NodeProto& node, std::string_view standard_op);

// Its own, or else that of its first output.
const std::string& name_of(const proto::NodeProto& node);

// Calls `visit(graph, attribute's name)` for the graphs in a node's attributes.
void for_each_subgraph(proto::NodeProto& node, const auto& visit) {
  for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) visit(*attribute.mutable_g(), attribute.name());
    if (attribute.graphs().empty()) continue;
    for (proto::GraphProto& graph : *attribute.mutable_graphs()) visit(graph, attribute.name());
  }
}

// Visits `graph`, then all the graphs inside it.
template <class Visit>
void for_each_graph(proto::GraphProto& graph, const Visit& visit) {
  visit(graph);
  for (proto::NodeProto& node : *graph.mutable_node()) {
    for_each_subgraph(node, [&](proto::GraphProto& inner, auto&) { for_each_graph(inner, visit); });
  }
}

// That of the tensors in a type, through sequences and optionals; 0 if it has none.
std::int32_t element_type(const proto::TypeProto& type);
void set_element_type(proto::TypeProto& type, std::int32_t element);

// 0 if the model does not import the domain.
int opset_of(const proto::ModelProto& model, std::string_view domain = "");
void set_opset(proto::ModelProto& model, std::string_view domain, int version);

proto::NodeProto& add_cast(proto::GraphProto& graph, const std::string& from, const std::string& to,
                           std::int32_t type);

// A tensor that stands for a blob is external data at the location "#<index>", which ONNX's
// checker takes for data in memory.
void point_to_blob(proto::TensorProto& tensor, std::size_t index);
std::optional<std::size_t> blob_index(const proto::TensorProto& tensor);

}  // namespace mezzo::onnx
