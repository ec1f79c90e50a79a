#pragma once

// Tensors have strides, so that a Transpose, a Slice and most Reshapes move nothing, and so that a
// convolution can hand the next one its channels last.

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "kernels/gemm/gemm.h"

namespace mezzo::provider {

template <class T, std::size_t kRoom = 5>
using Few = boost::container::small_vector<T, kRoom>;

using Shape = Few<std::size_t>;
using Order = Few<std::size_t>;  // Axes, from the outermost in memory to the innermost.
using Integers = Few<std::int64_t>;

// The numbers of TensorProto.DataType.
enum class Element : std::uint8_t {
  other = 0,
  fp32 = 1,
  int32 = 6,
  int64 = 7,
  boolean = 9,
  bf16 = 16
};

Element element_of(std::int32_t onnx_type);
std::size_t size_of(Element type);
constexpr bool is_floating(Element type) { return type == Element::fp32 || type == Element::bf16; }
constexpr bool is_integer(Element type) { return type == Element::int32 || type == Element::int64; }

struct Buffer;

struct Tensor {
  std::shared_ptr<Buffer> buffer;
  std::size_t offset = 0;  // In elements, like the strides.
  Element type = Element::other;
  Shape shape;
  Shape strides;

  [[nodiscard]] std::size_t rank() const { return shape.size(); }
  [[nodiscard]] Dtype dtype() const { return type == Element::bf16 ? Dtype::bf16 : Dtype::fp32; }
};

using Tensors = Few<Tensor, 3>;

// Throws InputError if no memory could hold that many.
std::size_t count_of(const Shape& shape);
std::string text_of(const Shape& shape);

// The sizes from `first` up to `last`.
Shape part_of(const Shape& shape, std::size_t first, std::size_t last);

Order row_major(std::size_t rank);
Order channels_last(std::size_t rank);

// Axes of one element, and those that repeat, keep their places.
Order order_of(const Tensor& tensor);

// Without memory.
Tensor dense_tensor(Element type, const Shape& shape, const Order& order);
bool is_dense(const Tensor& tensor, const Order& order);

// Axis i of the result is axis order[i] of `tensor`.
Tensor permuted(Tensor tensor, const Order& order);
Tensor transposed(Tensor matrices);
Tensor sliced(Tensor tensor, std::size_t axis, std::size_t first, std::size_t count);
Tensor with_axis(Tensor tensor, std::size_t axis);
Tensor without_axis(Tensor tensor, std::size_t axis, std::size_t index = 0);

// One axis as several, whose sizes multiply to its own.
Tensor unflattened(Tensor tensor, std::size_t axis, const Shape& sizes);

// Repeated to a shape that it can be broadcast to. Throws InputError for any other.
Tensor expanded(Tensor tensor, const Shape& shape);

// The same elements in another shape of their number, if strides can describe that.
std::optional<Tensor> viewed(const Tensor& tensor, const Shape& shape);

// As numpy does. Throws InputError if the two do not fit.
Shape broadcast(const Shape& a, const Shape& b);

// Counts from the end if it is negative. Throws InputError if there is no such axis.
std::size_t axis_in(std::int64_t axis, std::size_t rank);

// Where the elements of a tensor lie, counted in row-major order.
class Offsets {
 public:
  Offsets() = default;
  Offsets(const Shape& shape, const Shape& strides);

  [[nodiscard]] std::size_t at(std::size_t index) const;
  void list(std::size_t first, std::size_t count, std::size_t* to) const;

 private:
  Few<std::pair<std::size_t, std::size_t>, 3> axes_;  // Size and stride, from the innermost.
};

}  // namespace mezzo::provider
