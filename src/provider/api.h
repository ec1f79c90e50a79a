#pragma once

// The C API of the runtime that loaded the plugin. It is passed around, since a process may hold
// two runtimes: Python's package has one inside its extension module.

#include <onnxruntime_c_api.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace mezzo::provider {

// It holds as long as the value does.
struct TensorInfo {
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::span<const std::int64_t> shape;
  const void* data = nullptr;
};

struct Api {
  const OrtApi* ort = nullptr;

  const OrtApi* operator->() const { return ort; }

  // Throws with the status's message, and frees the status.
  void check(OrtStatus* status) const {
    if (status == nullptr) return;
    const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owned(status, ort->ReleaseStatus);
    throw std::runtime_error(ort->GetErrorMessage(status));
  }

  // For the calls that answer through their last argument.
  template <class Result>
  [[nodiscard]] Result get(const auto& call, auto... arguments) const {
    Result result = {};
    check(call(arguments..., &result));
    return result;
  }

  // For a pair of calls that count and list.
  template <class Item>
  [[nodiscard]] std::vector<Item> list(const auto& count, const auto& fill,
                                       const auto* owner) const {
    std::vector<Item> items(get<std::size_t>(count, owner));
    if (!items.empty()) check(fill(owner, items.data(), items.size()));
    return items;
  }

  [[nodiscard]] TensorInfo info_of(const OrtValue& value) const {
    TensorInfo info = {.data = get<const void*>(ort->GetTensorData, &value)};
    const std::int64_t* sizes = nullptr;
    const auto rank = get<std::size_t>(ort->GetTensorElementTypeAndShapeDataReference, &value,
                                       &info.type, &sizes);
    info.shape = {sizes, rank};
    return info;
  }
};

}  // namespace mezzo::provider
