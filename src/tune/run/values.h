#pragma once

// Between mezzo's arrays and ONNX Runtime's values.

#include <span>

#include "tune/data/samples.h"
#include "tune/run/runtime.h"

namespace mezzo::onnx {

Owned<OrtValue> to_tensor(const Runtime& runtime, const Array& array);

// The runtime has no call that makes an empty one.
Owned<OrtValue> to_sequence(const Runtime& runtime, std::span<const Array> arrays);

// All the tensors in it, in order.
Arrays to_arrays(const Runtime& runtime, OrtValue& value);

std::vector<std::int64_t> shape_of(const Runtime& runtime, const OrtValue& tensor);
std::vector<std::int64_t> shape_of(const Runtime& runtime, const OrtTensorTypeAndShapeInfo& info);

}  // namespace mezzo::onnx
