#pragma once

// The numbers in a tensor, wherever they are stored.

#include <cstdint>
#include <optional>

#include "kernels/extent.h"
#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"
#include "onnx/io/model.h"

namespace mezzo::onnx {

// Between mezzo's three types and TensorProto.DataType.
std::int32_t element_type(Dtype dtype);
std::optional<Dtype> dtype_of(std::int32_t element);
bool has_16_bits(std::int32_t element);

std::int64_t count_of(const proto::TensorProto& tensor);

// Known for floating tensors and for those of 32- and 64-bit signed integers.
std::optional<kernels::Extent> extent_of(const Model& model, const proto::TensorProto& tensor);

// Of Node::tensor, for each node.
using Extents = std::vector<std::optional<kernels::Extent>>;
Extents extents_of(const Model& model, const Graph& graph);

// Rounds to nearest even. Throws InputError if the tensor has more or fewer numbers than its shape
// says.
void convert(Model& model, proto::TensorProto& tensor, Dtype to);

}  // namespace mezzo::onnx
