#include "tune/run/values.h"

#include <algorithm>

#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

OrtAllocator* allocator_of(const Runtime& runtime) {
  OrtAllocator* allocator = nullptr;
  runtime.check(runtime.api->GetAllocatorWithDefaultOptions(&allocator));
  return allocator;
}

Owned<OrtTensorTypeAndShapeInfo> info_of(const Runtime& runtime, const OrtValue& tensor) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  runtime.check(runtime.api->GetTensorTypeAndShape(&tensor, &info));
  return {info, runtime.api->ReleaseTensorTypeAndShapeInfo};
}

char* data_of(const Runtime& runtime, OrtValue& tensor) {
  void* data = nullptr;
  runtime.check(runtime.api->GetTensorMutableData(&tensor, &data));
  return static_cast<char*>(data);
}

Array to_array(const Runtime& runtime, OrtValue& tensor) {
  const OrtApi& api = *runtime.api;
  ONNXTensorElementDataType type{};
  runtime.check(api.GetTensorElementType(info_of(runtime, tensor).get(), &type));
  Array array = {.type = type, .shape = shape_of(runtime, tensor)};
  const std::int64_t count = count_of(array.shape);
  if (array.type != element::kString) {
    if (count > 0) array.bytes.assign(data_of(runtime, tensor), byte_size(array.type, count));
    return array;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    std::size_t length = 0;
    runtime.check(api.GetStringTensorElementLength(&tensor, i, &length));
    std::string& text = array.strings.emplace_back(length, '\0');
    runtime.check(api.GetStringTensorElement(&tensor, length, i, text.data()));
  }
  return array;
}

}  // namespace

Owned<OrtValue> to_tensor(const Runtime& runtime, const Array& array) {
  const OrtApi& api = *runtime.api;
  OrtValue* made = nullptr;
  runtime.check(
      api.CreateTensorAsOrtValue(allocator_of(runtime), array.shape.data(), array.shape.size(),
                                 static_cast<ONNXTensorElementDataType>(array.type), &made));
  Owned<OrtValue> tensor(made, api.ReleaseValue);
  if (!array.bytes.empty()) std::ranges::copy(array.bytes, data_of(runtime, *tensor));
  for (std::size_t i = 0; i < array.strings.size(); ++i) {
    runtime.check(api.FillStringTensorElement(made, array.strings[i].c_str(), i));
  }
  return tensor;
}

Owned<OrtValue> to_sequence(const Runtime& runtime, std::span<const Array> arrays) {
  std::vector<Owned<OrtValue>> owned;
  std::vector<const OrtValue*> tensors;
  for (const Array& array : arrays)
    tensors.push_back(owned.emplace_back(to_tensor(runtime, array)).get());
  OrtValue* made = nullptr;
  runtime.check(
      runtime.api->CreateValue(tensors.data(), tensors.size(), ONNX_TYPE_SEQUENCE, &made));
  return {made, runtime.api->ReleaseValue};
}

Arrays to_arrays(const Runtime& runtime, OrtValue& value) {
  const OrtApi& api = *runtime.api;
  int present = 0;
  runtime.check(api.HasValue(&value, &present));
  if (present == 0) return {};
  int tensor = 0;
  runtime.check(api.IsTensor(&value, &tensor));
  if (tensor != 0) return {to_array(runtime, value)};
  std::size_t count = 0;
  runtime.check(api.GetValueCount(&value, &count));
  Arrays arrays;
  for (std::size_t i = 0; i < count; ++i) {
    OrtValue* part = nullptr;
    runtime.check(api.GetValue(&value, static_cast<int>(i), allocator_of(runtime), &part));
    const Owned<OrtValue> owned(part, api.ReleaseValue);
    std::ranges::move(to_arrays(runtime, *part), std::back_inserter(arrays));
  }
  return arrays;
}

std::vector<std::int64_t> shape_of(const Runtime& runtime, const OrtValue& tensor) {
  return shape_of(runtime, *info_of(runtime, tensor));
}

std::vector<std::int64_t> shape_of(const Runtime& runtime, const OrtTensorTypeAndShapeInfo& info) {
  std::size_t rank = 0;
  runtime.check(runtime.api->GetDimensionsCount(&info, &rank));
  std::vector<std::int64_t> shape(rank);
  runtime.check(runtime.api->GetDimensions(&info, shape.data(), rank));
  return shape;
}

}  // namespace mezzo::onnx
