#include "provider/graph.h"

#include <algorithm>
#include <unordered_map>

namespace mezzo::provider {
namespace {

void read_type(Api api, Value& value) {
  const OrtTypeInfo* info = nullptr;
  // The runtime reports a value of unknown type as an error.
  api->ReleaseStatus(api->GetValueInfoTypeInfo(value.handle, &info));
  if (info == nullptr) return;
  if (api.get<ONNXType>(api->GetOnnxTypeFromTypeInfo, info) != ONNX_TYPE_TENSOR) return;
  const auto* tensor =
      api.get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, info);
  const int type = api.get<ONNXTensorElementDataType>(api->GetTensorElementType, tensor);
  for (const Element known : {Element::fp32, Element::bf16, Element::int64, Element::boolean}) {
    if (type == static_cast<int>(known)) value.type = known;
  }
  value.rank = static_cast<std::int64_t>(api.get<std::size_t>(api->GetDimensionsCount, tensor));
}

template <class List>
List read_list(Api api, const OrtOpAttr* attribute, OrtOpAttrType type) {
  std::size_t bytes = 0;
  // Without room it fails, and says how much it needs.
  api->ReleaseStatus(api->ReadOpAttr(attribute, type, nullptr, 0, &bytes));
  List list(bytes / sizeof(typename List::value_type), 0);
  if (bytes > 0) api.check(api->ReadOpAttr(attribute, type, list.data(), bytes, &bytes));
  return list;
}

template <class Number>
Number read_number(Api api, const OrtOpAttr* attribute, OrtOpAttrType type) {
  Number number = 0;
  std::size_t bytes = 0;
  api.check(api->ReadOpAttr(attribute, type, &number, sizeof(number), &bytes));
  return number;
}

void read_attributes(Api api, Node& node) {
  for (const OrtOpAttr* attribute : api.list<const OrtOpAttr*>(
           api->Node_GetNumAttributes, api->Node_GetAttributes, node.handles[0])) {
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
    api->ReleaseStatus(api->OpAttr_GetType(attribute, &type));
    Attribute& value = node.attributes[api.get<const char*>(api->OpAttr_GetName, attribute)];
    if (type == ORT_OP_ATTR_INT) value = read_number<std::int64_t>(api, attribute, type);
    if (type == ORT_OP_ATTR_FLOAT) value = read_number<float>(api, attribute, type);
    if (type == ORT_OP_ATTR_STRING) value = read_list<std::string>(api, attribute, type);
    if (type == ORT_OP_ATTR_INTS)
      value = read_list<std::vector<std::int64_t>>(api, attribute, type);
  }
}

Node read_node(Api api, const OrtNode* handle) {
  Node node = {.handles = {handle}, .name = api.get<const char*>(api->Node_GetName, handle)};
  const char* provider = api.get<const char*>(api->Node_GetEpName, handle);
  const std::string_view domain = api.get<const char*>(api->Node_GetDomain, handle);
  if (domain.empty() && (provider == nullptr || *provider == '\0')) {
    node.op = api.get<const char*>(api->Node_GetOperatorType, handle);
    read_attributes(api, node);
  }
  return node;
}

}  // namespace

std::string label_of(const Node& node) {
  return "the " + node.op + " node" + (node.name.empty() ? "" : " \"" + node.name + "\"");
}

Graph::Graph(Api api, const OrtGraph& graph) : api(api) {
  std::unordered_map<std::string, std::size_t> ids;
  const auto operand = [&](const OrtValueInfo* handle) -> Operand {
    if (handle == nullptr) return std::nullopt;
    const auto [entry, is_new] =
        ids.try_emplace(api.get<const char*>(api->GetValueInfoName, handle), values.size());
    if (is_new) read_type(api, values.emplace_back(Value{.handle = handle, .name = entry->first}));
    return entry->second;
  };
  for (const OrtNode* handle :
       api.list<const OrtNode*>(api->Graph_GetNumNodes, api->Graph_GetNodes, &graph)) {
    Node node = read_node(api, handle);
    const auto captured = api.list<const OrtValueInfo*>(api->Node_GetNumImplicitInputs,
                                                        api->Node_GetImplicitInputs, handle);
    for (const auto& inputs : {inputs_of(api, *handle), captured}) {
      for (const OrtValueInfo* input : inputs) node.inputs.push_back(operand(input));
    }
    for (const OrtValueInfo* output : outputs_of(api, *handle))
      node.outputs.push_back(operand(output));
    nodes.push_back(std::move(node));
  }
  for (const OrtValueInfo* output :
       api.list<const OrtValueInfo*>(api->Graph_GetNumOutputs, api->Graph_GetOutputs, &graph)) {
    if (const Operand id = operand(output)) values[*id].is_output = true;
  }
  link();
}

void Graph::link() {
  for (Value& value : values) {
    value.producer.reset();
    value.consumers.clear();
  }
  for (std::size_t id = 0; id < nodes.size(); ++id) {
    for (const Operand& input : nodes[id].inputs) {
      if (input) values[*input].consumers.push_back(id);
    }
    for (const Operand& output : nodes[id].outputs) {
      if (output) values[*output].producer = id;
    }
  }
}

std::optional<Tensor> Graph::constant(Operand value) const {
  if (!value || values[*value].producer) return std::nullopt;
  const Value& known = values[*value];
  if (!api.get<bool>(api->ValueInfo_IsConstantInitializer, known.handle) ||
      is_hidden_constant(value)) {
    return std::nullopt;
  }
  const auto* stored = api.get<const OrtValue*>(api->ValueInfo_GetInitializerValue, known.handle);
  return tensor_of(api, *stored, known.type);
}

bool Graph::is_hidden_constant(Operand value) const {
  if (!value) return false;
  const OrtValueInfo* handle = values[*value].handle;
  if (!api.get<bool>(api->ValueInfo_IsConstantInitializer, handle) ||
      !api.get<bool>(api->ValueInfo_IsFromOuterScope, handle)) {
    return false;
  }
  const OrtValue* stored = nullptr;
  api->ReleaseStatus(api->ValueInfo_GetInitializerValue(handle, &stored));
  return stored == nullptr;
}

Tensor tensor_of(Api api, const OrtValue& value, Element type) {
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> info(
      api.get<OrtTensorTypeAndShapeInfo*>(api->GetTensorTypeAndShape, &value),
      api->ReleaseTensorTypeAndShapeInfo);
  const auto sizes =
      api.list<std::int64_t>(api->GetDimensionsCount, api->GetDimensions, info.get());
  Tensor tensor = dense_tensor(type, {sizes.begin(), sizes.end()}, row_major(sizes.size()));
  tensor.data = const_cast<void*>(api.get<const void*>(api->GetTensorData, &value));
  return tensor;
}

std::vector<const OrtValueInfo*> inputs_of(Api api, const OrtNode& node) {
  return api.list<const OrtValueInfo*>(api->Node_GetNumInputs, api->Node_GetInputs, &node);
}

std::vector<const OrtValueInfo*> outputs_of(Api api, const OrtNode& node) {
  return api.list<const OrtValueInfo*>(api->Node_GetNumOutputs, api->Node_GetOutputs, &node);
}

}  // namespace mezzo::provider
