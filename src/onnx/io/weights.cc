#include "onnx/io/weights.h"

#include <cstring>
#include <format>
#include <string>

#include "core/formats.h"
#include "kernels/convert.h"
#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

using proto::TensorProto;

template <class Stored>
std::string packed(const auto& numbers) {
  const std::vector<Stored> stored(numbers.begin(), numbers.end());
  std::string bytes(stored.size() * sizeof(Stored), '\0');
  if (!stored.empty()) std::memcpy(bytes.data(), stored.data(), bytes.size());
  return bytes;
}

std::string typed_data(const TensorProto& tensor) {
  switch (tensor.data_type()) {
    case TensorProto::FLOAT:
      return packed<float>(tensor.float_data());
    case TensorProto::DOUBLE:
      return packed<double>(tensor.double_data());
    case TensorProto::INT32:
      return packed<std::int32_t>(tensor.int32_data());
    case TensorProto::INT64:
      return packed<std::int64_t>(tensor.int64_data());
    default:
      return packed<std::uint16_t>(tensor.int32_data());
  }
}

std::string raw_data(const Model& model, const TensorProto& tensor) {
  std::string bytes = tensor.has_raw_data() ? tensor.raw_data() : typed_data(tensor);
  const std::vector<std::int64_t> shape(tensor.dims().begin(), tensor.dims().end());
  if (bytes.size() != byte_size(tensor.data_type(), count_of(shape))) {
    throw InputError(std::format(
        R"({}: the weight "{}" has {} bytes, which is not its shape {}; export it again)",
        model.name, tensor.name(), bytes.size(), shape_text(shape)));
  }
  return bytes;
}

template <class Number>
kernels::Extent extent_as_floats(std::string_view bytes) {
  std::vector<float> floats(bytes.size() / sizeof(Number));
  for (std::size_t i = 0; i < floats.size(); ++i) {
    Number number{};
    std::memcpy(&number, &bytes[i * sizeof(Number)], sizeof(Number));
    floats[i] = static_cast<float>(number);
  }
  return kernels::extent_of({.data = floats.data(), .size = floats.size()});
}

kernels::Extent extent_of_piece(std::string_view bytes, std::int32_t type) {
  if (const auto dtype = dtype_of(type)) {
    return kernels::extent_of(
        {.data = bytes.data(), .size = bytes.size() / mezzo::size_of(*dtype), .dtype = *dtype});
  }
  if (type == TensorProto::DOUBLE) return extent_as_floats<double>(bytes);
  if (type == TensorProto::INT32) return extent_as_floats<std::int32_t>(bytes);
  return extent_as_floats<std::int64_t>(bytes);
}

}  // namespace

std::int32_t element_type(Dtype dtype) { return traits_of(dtype).onnx_type; }

std::optional<Dtype> dtype_of(std::int32_t element) { return dtype_with_onnx_type(element); }

bool has_16_bits(std::int32_t element) {
  return size_of(dtype_of(element).value_or(Dtype::fp32)) == 2;
}

std::int64_t count_of(const TensorProto& tensor) {
  return count_of({tensor.dims().data(), static_cast<std::size_t>(tensor.dims_size())});
}

std::optional<kernels::Extent> extent_of(const Model& model, const TensorProto& tensor) {
  const std::int32_t type = tensor.data_type();
  if (!is_floating(type) && type != TensorProto::INT32 && type != TensorProto::INT64) return {};
  const auto index = blob_index(tensor);
  if (!index) return extent_of_piece(raw_data(model, tensor), type);
  kernels::Extent extent;
  read(model.blobs.at(*index),
       [&](std::string_view piece) { extent = merged(extent, extent_of_piece(piece, type)); });
  return extent;
}

Extents extents_of(const Model& model, const Graph& graph) {
  Extents extents;
  extents.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    extents.push_back(node.tensor == nullptr ? std::nullopt : extent_of(model, *node.tensor));
  }
  return extents;
}

void convert(Model& model, TensorProto& tensor, Dtype to) {
  const auto from = dtype_of(tensor.data_type());
  if (!from || from == to) return;
  if (const auto index = blob_index(tensor)) {
    Blob blob = model.blobs.at(*index);  // The copies of an inlined function share theirs.
    if (blob.types.empty()) blob.types = {*from};
    blob.types.push_back(to);
    point_to_blob(tensor, model.blobs.size());
    model.blobs.push_back(std::move(blob));
  } else {
    const std::string bytes = raw_data(model, tensor);
    const std::size_t count = bytes.size() / mezzo::size_of(*from);
    std::string& result = *tensor.mutable_raw_data();
    result.resize(count * mezzo::size_of(to));
    kernels::convert({.data = bytes.data(), .size = count, .dtype = *from},
                     {.data = result.data(), .size = count, .dtype = to}, {});
    tensor.clear_float_data();
    tensor.clear_int32_data();
  }
  tensor.set_data_type(element_type(to));
}

}  // namespace mezzo::onnx
