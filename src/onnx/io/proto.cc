#include "onnx/io/proto.h"

#include <algorithm>
#include <utility>

namespace mezzo::onnx {

const proto::AttributeProto* find_attribute(const proto::NodeProto& node, std::string_view name) {
  const auto found = std::ranges::find(node.attribute(), name, &proto::AttributeProto::name);
  return found == node.attribute().end() ? nullptr : &*found;
}

proto::AttributeProto* find_attribute(proto::NodeProto& node, std::string_view name) {
  return const_cast<proto::AttributeProto*>(find_attribute(std::as_const(node), name));
}

proto::AttributeProto& reset_attribute(proto::NodeProto& node, std::string_view name,
                                       proto::AttributeProto::AttributeType type) {
  proto::AttributeProto* attribute = find_attribute(node, name);
  if (attribute == nullptr) attribute = node.add_attribute();
  attribute->Clear();
  attribute->set_name(name);
  attribute->set_type(type);
  return *attribute;
}

bool is_op(const proto::NodeProto& node, std::string_view standard_op) {
  return node.op_type() == standard_op && node.domain().empty();
}

const std::string& name_of(const proto::NodeProto& node) {
  if (!node.name().empty()) return node.name();
  const auto named = std::ranges::find_if_not(node.output(), &std::string::empty);
  return named == node.output().end() ? node.op_type() : *named;
}

std::int32_t element_type(const proto::TypeProto& type) {
  if (type.has_sequence_type()) return element_type(type.sequence_type().elem_type());
  if (type.has_optional_type()) return element_type(type.optional_type().elem_type());
  if (type.has_sparse_tensor_type()) return type.sparse_tensor_type().elem_type();
  return type.tensor_type().elem_type();
}

void set_element_type(proto::TypeProto& type, std::int32_t element) {
  if (type.has_sequence_type()) {
    set_element_type(*type.mutable_sequence_type()->mutable_elem_type(), element);
  } else if (type.has_optional_type()) {
    set_element_type(*type.mutable_optional_type()->mutable_elem_type(), element);
  } else if (type.has_sparse_tensor_type()) {
    type.mutable_sparse_tensor_type()->set_elem_type(element);
  } else if (type.has_tensor_type()) {
    type.mutable_tensor_type()->set_elem_type(element);
  }
}

int opset_of(const proto::ModelProto& model, std::string_view domain) {
  const auto& imports = model.opset_import();
  const auto found = std::ranges::find(imports, domain, &proto::OperatorSetIdProto::domain);
  return found == imports.end() ? 0 : static_cast<int>(found->version());
}

void set_opset(proto::ModelProto& model, std::string_view domain, int version) {
  auto& imports = *model.mutable_opset_import();
  const auto found = std::ranges::find(imports, domain, &proto::OperatorSetIdProto::domain);
  proto::OperatorSetIdProto& opset = found == imports.end() ? *imports.Add() : *found;
  opset.set_domain(domain);
  opset.set_version(version);
}

proto::NodeProto& add_cast(proto::GraphProto& graph, const std::string& from, const std::string& to,
                           std::int32_t type) {
  proto::NodeProto& cast = *graph.add_node();
  cast.set_op_type("Cast");
  cast.add_input(from);
  cast.add_output(to);
  reset_attribute(cast, "to", proto::AttributeProto::INT).set_i(type);
  return cast;
}

void point_to_blob(proto::TensorProto& tensor, std::size_t index) {
  tensor.set_data_location(proto::TensorProto::EXTERNAL);
  tensor.clear_external_data();
  proto::StringStringEntryProto& entry = *tensor.add_external_data();
  entry.set_key("location");
  entry.set_value("#" + std::to_string(index));
}

std::optional<std::size_t> blob_index(const proto::TensorProto& tensor) {
  if (tensor.data_location() != proto::TensorProto::EXTERNAL) return std::nullopt;
  return std::stoull(tensor.external_data(0).value().substr(1));
}

}  // namespace mezzo::onnx
