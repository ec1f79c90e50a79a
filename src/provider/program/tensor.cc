#include "provider/program/tensor.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <ranges>

#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

auto place(auto& list, std::size_t index) {
  return list.begin() + static_cast<std::ptrdiff_t>(index);
}

}  // namespace

Element element_of(std::int32_t onnx_type) {
  using enum Element;
  for (const Element known : {fp32, bf16, int64, int32, boolean}) {
    if (onnx_type == static_cast<int>(known)) return known;
  }
  return other;
}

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

Shape part_of(const Shape& shape, std::size_t first, std::size_t last) {
  return {place(shape, first), place(shape, last)};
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
  const auto moves = [&](std::size_t axis) {
    return tensor.shape[axis] > 1 && tensor.strides[axis] > 0;
  };
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (!moves(order[i])) continue;
    for (std::size_t j = i + 1; j < order.size(); ++j) {
      if (moves(order[j]) && tensor.strides[order[j]] > tensor.strides[order[i]])
        std::swap(order[i], order[j]);
    }
  }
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

bool is_dense(const Tensor& tensor, const Order& order) {
  std::size_t stride = 1;
  for (const std::size_t axis : order | std::views::reverse) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

Tensor permuted(Tensor tensor, const Order& order) {
  const Shape shape = tensor.shape;
  const Shape strides = tensor.strides;
  for (std::size_t i = 0; i < order.size(); ++i) {
    tensor.shape[i] = shape[order[i]];
    tensor.strides[i] = strides[order[i]];
  }
  return tensor;
}

Tensor transposed(Tensor matrices) {
  std::swap(matrices.shape.back(), matrices.shape[matrices.rank() - 2]);
  std::swap(matrices.strides.back(), matrices.strides[matrices.rank() - 2]);
  return matrices;
}

Tensor sliced(Tensor tensor, std::size_t axis, std::size_t first, std::size_t count) {
  if (count > 0) tensor.offset += first * tensor.strides[axis];
  tensor.shape[axis] = count;
  return tensor;
}

Tensor with_axis(Tensor tensor, std::size_t axis) {
  tensor.shape.insert(place(tensor.shape, axis), 1);
  tensor.strides.insert(place(tensor.strides, axis), 0);
  return tensor;
}

Tensor without_axis(Tensor tensor, std::size_t axis, std::size_t index) {
  tensor.offset += index * tensor.strides[axis];
  tensor.shape.erase(place(tensor.shape, axis));
  tensor.strides.erase(place(tensor.strides, axis));
  return tensor;
}

Tensor unflattened(Tensor tensor, std::size_t axis, const Shape& sizes) {
  if (count_of(sizes) != tensor.shape[axis]) {
    throw InputError(std::format("axis {} of the shape {} cannot be split into {}", axis,
                                 text_of(tensor.shape), text_of(sizes)));
  }
  std::size_t stride = tensor.strides[axis];
  tensor = without_axis(std::move(tensor), axis);
  for (const std::size_t size : sizes | std::views::reverse) {
    tensor.shape.insert(place(tensor.shape, axis), size);
    tensor.strides.insert(place(tensor.strides, axis), stride);
    stride *= size;
  }
  return tensor;
}

Tensor expanded(Tensor tensor, const Shape& shape) {
  if (tensor.shape == shape) return tensor;
  if (broadcast(tensor.shape, shape) != shape) {
    throw InputError(std::format("the shape {} cannot be broadcast to {}", text_of(tensor.shape),
                                 text_of(shape)));
  }
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) tensor.strides[axis] = 0;
  }
  tensor.strides.insert(tensor.strides.begin(), shape.size() - tensor.rank(), 0);
  tensor.shape = shape;
  return tensor;
}

// From the inside out, each new axis is cut from a run of elements that lie evenly. The run grows
// by the next old axis whenever it is too short.
std::optional<Tensor> viewed(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape == shape) return tensor;
  Tensor result = {.buffer = tensor.buffer,
                   .offset = tensor.offset,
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

std::size_t axis_in(std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (axis < -count || axis >= count) {
    throw InputError(std::format("a tensor of {} dimensions has no axis {}", rank, axis));
  }
  return axis < 0 ? axis + count : axis;
}

Offsets::Offsets(const Shape& shape, const Shape& strides) {
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (!axes_.empty() && strides[axis] == axes_.back().first * axes_.back().second) {
      axes_.back().first *= shape[axis];
    } else {
      axes_.emplace_back(shape[axis], strides[axis]);
    }
  }
}

std::size_t Offsets::at(std::size_t index) const {
  std::size_t offset = 0;
  for (const auto& [size, stride] : axes_) {
    if (index < size) return offset + (index * stride);
    offset += index % size * stride;
    index /= size;
  }
  return offset;
}

void Offsets::list(std::size_t first, std::size_t count, std::size_t* to) const {
  const auto [size, stride] =
      axes_.empty() ? std::pair<std::size_t, std::size_t>(1, 0) : axes_.front();
  for (const std::size_t end = first + count; first < end;) {
    const std::size_t start = at(first);
    const std::size_t run = std::min(end - first, size - (first % size));
    for (std::size_t i = 0; i < run; ++i) *to++ = start + (i * stride);
    first += run;
  }
}

}  // namespace mezzo::provider
