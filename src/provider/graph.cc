#include "provider/graph.h"

#include <algorithm>
#include <unordered_map>

#include "provider/program/planner.h"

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
  value.type = element_of(api.get<ONNXTensorElementDataType>(api->GetTensorElementType, tensor));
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

// Of a tensor, only its first number, which is all that a ConstantOfShape has.
Attributes::Value read_first_number(Api api, const OrtOpAttr* attribute) {
  const std::unique_ptr<OrtValue, void (*)(OrtValue*)> value(
      api.get<OrtValue*>(api->OpAttr_GetTensorAttributeAsOrtValue, attribute), api->ReleaseValue);
  const Tensor tensor = tensor_of(api, *value);
  if (tensor.type == Element::other || count_of(tensor.shape) == 0) return {};
  if (!is_floating(tensor.type)) return integer_at(tensor.buffer->data, tensor.type, 0);
  return static_cast<float>(number_at(tensor.buffer->data, tensor.type, 0));
}

Attributes::Value read_attribute(Api api, const OrtOpAttr* attribute, const Node& node) {
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  api->ReleaseStatus(api->OpAttr_GetType(attribute, &type));
  if (type == ORT_OP_ATTR_INT) return read_number<std::int64_t>(api, attribute, type);
  if (type == ORT_OP_ATTR_FLOAT) return read_number<float>(api, attribute, type);
  if (type == ORT_OP_ATTR_INTS) return read_list<Attributes::List>(api, attribute, type);
  if (type == ORT_OP_ATTR_TENSOR && node.op == "ConstantOfShape")
    return read_first_number(api, attribute);
  if (type != ORT_OP_ATTR_STRING && type != ORT_OP_ATTR_STRINGS) return {};
  auto text = read_list<std::string>(api, attribute, type);
  if (text.ends_with('\0')) text.pop_back();
  std::ranges::replace(text, '\0', ' ');
  return text;
}

Node read_node(Api api, const OrtNode* handle) {
  Node node = {.handles = {handle}, .name = api.get<const char*>(api->Node_GetName, handle)};
  const char* provider = api.get<const char*>(api->Node_GetEpName, handle);
  if (provider != nullptr && *provider != '\0') return node;
  const std::string domain = api.get<const char*>(api->Node_GetDomain, handle);
  node.op = (domain.empty() ? "" : domain + "::") +
            api.get<const char*>(api->Node_GetOperatorType, handle);
  for (const OrtOpAttr* attribute :
       api.list<const OrtOpAttr*>(api->Node_GetNumAttributes, api->Node_GetAttributes, handle)) {
    node.attributes.values[api.get<const char*>(api->OpAttr_GetName, attribute)] =
        read_attribute(api, attribute, node);
  }
  return node;
}

// The options do not list the initializers that they replace, but refuse a second for a name.
void find_replaced(Api api, const OrtSessionOptions& options, std::vector<Value>& values) {
  const std::unique_ptr<OrtMemoryInfo, void (*)(OrtMemoryInfo*)> memory(
      api.get<OrtMemoryInfo*>(api->CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault),
      api->ReleaseMemoryInfo);
  float number = 0;
  const std::unique_ptr<OrtValue, void (*)(OrtValue*)> probe(
      api.get<OrtValue*>(api->CreateTensorWithDataAsOrtValue, memory.get(), &number, sizeof(number),
                         nullptr, 0, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
      api->ReleaseValue);
  const std::unique_ptr<OrtSessionOptions, void (*)(OrtSessionOptions*)> copy(
      api.get<OrtSessionOptions*>(api->CloneSessionOptions, &options), api->ReleaseSessionOptions);
  for (Value& value : values) {
    if (!api.get<bool>(api->ValueInfo_IsConstantInitializer, value.handle)) continue;
    OrtStatus* refusal = api->AddInitializer(copy.get(), value.name.c_str(), probe.get());
    value.is_replaced = refusal != nullptr;
    api->ReleaseStatus(refusal);
  }
}

}  // namespace

std::string label_of(const Node& node) {
  return "the " + node.op + " node" + (node.name.empty() ? "" : " \"" + node.name + "\"");
}

Graph::Graph(Api api, const OrtGraph& graph, const OrtSessionOptions& options) : api(api) {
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
  find_replaced(api, options, values);
  link();
}

Signature Graph::signature_of(const Node& node) const {
  const auto types_of = [&](const std::vector<Operand>& operands) {
    Signature::Types types;
    for (const Operand& each : operands)
      types.push_back(each ? static_cast<std::int32_t>(type_of(each)) : Signature::kLeftOut);
    return types;
  };
  return {.op = node.op,
          .inputs = types_of(node.inputs),
          .outputs = types_of(node.outputs),
          .attributes = node.attributes};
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
  return tensor_of(api, *stored);
}

bool Graph::is_hidden_constant(Operand value) const {
  if (!value) return false;
  if (values[*value].is_replaced) return true;
  const OrtValueInfo* handle = values[*value].handle;
  if (!api.get<bool>(api->ValueInfo_IsConstantInitializer, handle) ||
      !api.get<bool>(api->ValueInfo_IsFromOuterScope, handle)) {
    return false;
  }
  const OrtValue* stored = nullptr;
  api->ReleaseStatus(api->ValueInfo_GetInitializerValue(handle, &stored));
  return stored == nullptr;
}

Tensor tensor_of(Api api, const OrtValue& value) {
  const TensorInfo info = api.info_of(value);
  return borrowed_tensor(element_of(info.type), {info.shape.begin(), info.shape.end()}, info.data);
}

std::vector<const OrtValueInfo*> inputs_of(Api api, const OrtNode& node) {
  return api.list<const OrtValueInfo*>(api->Node_GetNumInputs, api->Node_GetInputs, &node);
}

std::vector<const OrtValueInfo*> outputs_of(Api api, const OrtNode& node) {
  return api.list<const OrtValueInfo*>(api->Node_GetNumOutputs, api->Node_GetOutputs, &node);
}

}  // namespace mezzo::provider
