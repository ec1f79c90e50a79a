#include "provider/program/tensor.h"

#include <algorithm>
#include <format>
#include <new>
#include <numeric>
#include <ranges>

#include "mezzo/error.h"

namespace mezzo::provider {

std::size_t size_of(Element type) {
  switch (type) {
    case Element::boolean:
      return 1;
    case Element::bf16:
      return 2;
    case Element::int64:
      return 8;
    default:
      return 4;
  }
}

const Host& loading_host() {
  constexpr std::align_val_t kCacheLine{64};
  static const Host host = {.allocate = [](std::size_t bytes) {
    return std::shared_ptr<void>(operator new(bytes, kCacheLine),
                                 [](void* data) { operator delete(data, kCacheLine); });
  }};
  return host;
}

std::size_t count_of(const Shape& shape) {
  constexpr std::size_t kMost = std::size_t{1} << 48;
  std::size_t count = 1;
  for (const std::size_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count) || count > kMost) {
      throw InputError(std::format("a tensor of shape {} is too large", text_of(shape)));
    }
  }
  return count;
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const std::size_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Order row_major(std::size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order channels_last(std::size_t rank) {
  Order order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Order order_of(const Tensor& tensor) {
  Order order = row_major(tensor.rank());
  std::ranges::sort(order, [&](std::size_t a, std::size_t b) {
    return std::pair(tensor.strides[b], a) < std::pair(tensor.strides[a], b);
  });
  return order;
}

Tensor dense_tensor(Element type, const Shape& shape, const Order& order) {
  Tensor tensor = {.type = type, .shape = shape, .strides = Shape(shape.size())};
  std::size_t stride = 1;
  for (const std::size_t axis : order | std::views::reverse) {
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

Tensor allocate(const Host& host, Element type, const Shape& shape, const Order& order) {
  Tensor tensor = dense_tensor(type, shape, order);
  tensor.owner = host.allocate(std::max<std::size_t>(count_of(shape), 1) * size_of(type));
  tensor.data = tensor.owner.get();
  return tensor;
}

bool is_dense(const Tensor& tensor, const Order& order) {
  std::size_t stride = 1;
  for (const std::size_t axis : order | std::views::reverse) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

Tensor permuted(const Tensor& tensor, const Order& order) {
  Tensor result = tensor;
  for (std::size_t i = 0; i < order.size(); ++i) {
    result.shape[i] = tensor.shape[order[i]];
    result.strides[i] = tensor.strides[order[i]];
  }
  return result;
}

// From the inside out, each new axis is cut from a run of elements that lie evenly. The run grows
// by the next old axis whenever it is too short.
std::optional<Tensor> viewed(const Tensor& tensor, const Shape& shape) {
  Tensor result = {.owner = tensor.owner,
                   .data = tensor.data,
                   .type = tensor.type,
                   .shape = shape,
                   .strides = Shape(shape.size(), 1)};
  if (count_of(shape) == 0) return result;
  std::size_t old = tensor.rank();
  std::size_t run = 1;
  std::size_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    while (run % shape[axis] != 0) {
      if (tensor.shape[--old] == 1) continue;
      if (run == 1) stride = tensor.strides[old];
      if (tensor.strides[old] != run * stride) return std::nullopt;
      run *= tensor.shape[old];
    }
    result.strides[axis] = stride;
    stride *= shape[axis];
    run /= shape[axis];
  }
  return result;
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape result = a;
  for (std::size_t i = 0; i < b.size(); ++i) {
    std::size_t& size = result[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (b[i] != 1 && b[i] != size) {
      throw InputError(
          std::format("the shapes {} and {} cannot be broadcast", text_of(a), text_of(b)));
    }
  }
  return result;
}

std::size_t broadcast_stride(const Tensor& tensor, std::size_t rank, std::size_t axis) {
  if (axis + tensor.rank() < rank) return 0;
  const std::size_t own = axis + tensor.rank() - rank;
  return tensor.shape[own] == 1 ? 0 : tensor.strides[own];
}

kernels::Matrices matrix_of(const Tensor& tensor) {
  return {.data = tensor.data,
          .dtype = tensor.dtype(),
          .row_stride = tensor.strides[tensor.rank() - 2],
          .column_stride = tensor.shape.back() == 1 ? 1 : tensor.strides.back()};
}

std::size_t axis_in(std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (axis < -count || axis >= count) {
    throw InputError(std::format("a tensor of {} dimensions has no axis {}", rank, axis));
  }
  return axis < 0 ? axis + count : axis;
}

}  // namespace mezzo::provider
