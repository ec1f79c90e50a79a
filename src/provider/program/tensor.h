#pragma once

// Tensors have strides, so that a Transpose, a Split and most Reshapes move nothing, and so that a
// convolution can hand the next one its channels last.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/gemm/gemm.h"

namespace mezzo::provider {

using Shape = std::vector<std::size_t>;
using Order = std::vector<std::size_t>;  // Axes, from the outermost in memory to the innermost.

// The numbers of TensorProto.DataType.
enum class Element : std::uint8_t { other = 0, fp32 = 1, int64 = 7, boolean = 9, bf16 = 16 };

std::size_t size_of(Element type);

struct Tensor {
  std::shared_ptr<void> owner;  // Null if the memory is the runtime's.
  void* data = nullptr;
  Element type = Element::fp32;
  Shape shape;
  Shape strides;  // In elements.

  [[nodiscard]] std::size_t rank() const { return shape.size(); }
  [[nodiscard]] Dtype dtype() const { return type == Element::bf16 ? Dtype::bf16 : Dtype::fp32; }
  [[nodiscard]] void* at(std::size_t offset) const {
    return static_cast<std::byte*>(data) + (offset * size_of(type));
  }
};

// What a run borrows from the runtime.
struct Host {
  kernels::Threads threads;
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate;
};

// One thread and the heap, for work at load time.
const Host& loading_host();

// Throws InputError if no memory could hold that many.
std::size_t count_of(const Shape& shape);
std::string text_of(const Shape& shape);

Order row_major(std::size_t rank);
Order channels_last(std::size_t rank);
Order order_of(const Tensor& tensor);

// Without memory.
Tensor dense_tensor(Element type, const Shape& shape, const Order& order);
Tensor allocate(const Host& host, Element type, const Shape& shape, const Order& order);
bool is_dense(const Tensor& tensor, const Order& order);

// Axis i of the result is axis order[i] of `tensor`.
Tensor permuted(const Tensor& tensor, const Order& order);

// The same elements in another shape of their number, if strides can describe that.
std::optional<Tensor> viewed(const Tensor& tensor, const Shape& shape);

// As numpy does. Throws InputError if the two do not fit.
Shape broadcast(const Shape& a, const Shape& b);

// The stride along an axis of a shape with `rank` axes, to which the tensor is broadcast.
std::size_t broadcast_stride(const Tensor& tensor, std::size_t rank, std::size_t axis);

// Of its last two axes.
kernels::Matrices matrix_of(const Tensor& tensor);

// Counts from the end if it is negative. Throws InputError if there is no such axis.
std::size_t axis_in(std::int64_t axis, std::size_t rank);

}  // namespace mezzo::provider
