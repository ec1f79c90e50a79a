#pragma once

#include "provider/program/planner.h"

namespace mezzo::provider {

// As ONNX's Gather. A run throws InputError for an index that is out of range.
Tensor gathered(Planner& planner, Tensor data, std::size_t axis, const Tensor& indices);

}  // namespace mezzo::provider
