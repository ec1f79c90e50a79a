#pragma once

#include "provider/program/copy.h"

namespace mezzo::provider {

// As ONNX's Gather. A run throws InputError for an index that is out of range.
Tensor gathered(Planner& planner, Tensor data, std::size_t axis, const Tensor& indices);

// In its own type and order.
Tensor padded_with(Planner& planner, Tensor x, const Margins& margins, Argument value);

}  // namespace mezzo::provider
