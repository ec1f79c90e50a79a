#pragma once

// Ops that only rearrange, as ONNX defines them. All throw InputError for what does not fit.

#include <cstdint>
#include <vector>

#include "provider/program/tensor.h"

namespace mezzo::provider {

using Integers = std::vector<std::int64_t>;

// Of a dense tensor of int64.
Integers integers_of(const Tensor& tensor);

Tensor reshape(const Host& host, const Tensor& input, const Integers& sizes, bool allows_zero);
Tensor flatten(const Host& host, const Tensor& input, std::int64_t axis);
Tensor transpose(const Tensor& input, const Integers& axes);

// Without `sizes`, into even parts of which the last may be smaller.
std::vector<Tensor> split(const Tensor& input, std::int64_t axis, Integers sizes,
                          std::size_t parts);

// A vector of that many numbers, shaped to broadcast along the second of `rank` axes.
Tensor per_channel(const Tensor& vector, std::size_t channels, std::size_t rank);

}  // namespace mezzo::provider
