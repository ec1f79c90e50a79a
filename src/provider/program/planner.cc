#include "provider/program/planner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "provider/program/fusion.h"

namespace mezzo::provider {
namespace {

Tensor with_buffer(Tensor tensor) {
  tensor.buffer = std::make_shared<Buffer>();
  tensor.buffer->size = count_of(tensor.shape) * size_of(tensor.type);
  return tensor;
}

void own_memory(Buffer& buffer) {
  if (buffer.size > buffer.few.size()) buffer.owner = allocate_bytes(buffer.size);
  buffer.data = buffer.owner ? buffer.owner.get() : buffer.few.data();
}

template <class T>
T element(const std::byte* data, std::size_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof(T)), sizeof(T));
  return value;
}

}  // namespace

Tensor known_tensor(Element type, const Shape& shape) {
  Tensor tensor = with_buffer(dense_tensor(type, shape, row_major(shape.size())));
  own_memory(*tensor.buffer);
  return tensor;
}

Tensor borrowed_tensor(Element type, const Shape& shape, const void* data) {
  if (count_of(shape) == 0) return known_tensor(type, shape);
  Tensor tensor = with_buffer(dense_tensor(type, shape, row_major(shape.size())));
  tensor.buffer->data = static_cast<std::byte*>(const_cast<void*>(data));
  return tensor;
}

bool is_whole(const Tensor& tensor) {
  return count_of(tensor.shape) * size_of(tensor.type) == tensor.buffer->size &&
         is_dense(tensor, order_of(tensor));
}

double number_at(const std::byte* data, Element type, std::size_t index) {
  if (!is_floating(type)) return static_cast<double>(integer_at(data, type, index));
  return type == Element::fp32
             ? element<float>(data, index)
             : std::bit_cast<float>(std::uint32_t{element<std::uint16_t>(data, index)} << 16);
}

std::int64_t integer_at(const std::byte* data, Element type, std::size_t index) {
  if (type == Element::int64) return element<std::int64_t>(data, index);
  if (type == Element::int32) return element<std::int32_t>(data, index);
  if (type == Element::boolean) return element<std::uint8_t>(data, index);
  constexpr double kMost = 0x1p63 - 1024;
  const double number = number_at(data, type, index);
  return number == number ? static_cast<std::int64_t>(std::clamp(number, -kMost, kMost)) : 0;
}

Tensor Planner::in_new_slot(Tensor tensor) {
  tensor = with_buffer(std::move(tensor));
  tensor.buffer->slot = &plan_.slots.emplace_back();
  tensor.buffer->plan = &plan_;
  return tensor;
}

Tensor Planner::input(Port& port, Element type, const void* data) {
  Tensor tensor = in_new_slot(dense_tensor(type, port.shape, row_major(port.shape.size())));
  tensor.buffer->input = &port;
  port.slot = tensor.buffer->slot;
  port.slot->data = static_cast<std::byte*>(const_cast<void*>(data));
  return tensor;
}

Port Planner::output(const Tensor& whole) {
  address(whole);
  whole.buffer->slot->offset.reset();
  return {.slot = whole.buffer->slot, .shape = whole.shape};
}

Tensor Planner::allocate(Element type, const Shape& shape, const Order& order) {
  Tensor tensor = with_buffer(dense_tensor(type, shape, order));
  give_memory(*tensor.buffer);
  return tensor;
}

Tensor Planner::allocate_packed(const Shape& shape) {
  if (weights == nullptr) return allocate(Element::bf16, shape, row_major(shape.size()));
  Tensor tensor = with_buffer(dense_tensor(Element::bf16, shape, row_major(shape.size())));
  tensor.buffer->owner = weights->allocate(tensor.buffer->size);
  tensor.buffer->data = tensor.buffer->owner.get();
  return tensor;
}

void Planner::give_memory(Buffer& buffer) {
  if (at_once) {
    own_memory(buffer);
    return;
  }
  buffer.slot = &plan_.slots.emplace_back(
      Slot{.size = buffer.size, .first = plan_.sequence.size(), .offset = 0});
  buffer.plan = &plan_;
}

Address Planner::address(const Tensor& tensor) {
  Buffer& buffer = *tensor.buffer;
  if (buffer.fusion) finish(*this, buffer.fusion);
  if (at_once) read(tensor);
  if (buffer.data != nullptr && !buffer.is_constant && !at_once) {
    plan_.known.push_back(tensor.buffer);
    plan_.known_size += buffer.size;
  }
  return {.base = buffer.slot != nullptr ? &buffer.slot->data : &buffer.data,
          .offset = buffer.size == 0 ? 0 : tensor.offset * size_of(tensor.type)};
}

const std::byte* Planner::read(const Tensor& tensor) {
  const Buffer& buffer = *tensor.buffer;
  if (buffer.fusion && at_once) finish(*this, buffer.fusion);
  if (buffer.size == 0) return buffer.few.data();
  if (buffer.input == nullptr && buffer.data == nullptr) {
    throw std::logic_error("mezzo's provider needs numbers that it has not computed yet");
  }
  const std::byte* data = buffer.input != nullptr ? buffer.slot->data : buffer.data;
  if (buffer.input != nullptr && !buffer.input->contents)
    buffer.input->contents.emplace(data, data + buffer.size);
  return data + (tensor.offset * size_of(tensor.type));
}

// Each slice has a slot, which a launch before each round points at the next one.
void Planner::scan(const Tensors& sequences, bool backward,
                   const std::function<void(const Tensors&)>& body) {
  const std::size_t length = sequences.front().shape[0];
  if (at_once || length <= 1) {
    for (std::size_t i = 0; i < length; ++i) {
      Tensors slices;
      for (const Tensor& each : sequences)
        slices.push_back(without_axis(each, 0, backward ? length - 1 - i : i));
      body(slices);
    }
    return;
  }
  struct Cursor {
    Slot* slot;
    Address start;
    std::size_t step;
  };
  std::vector<Cursor> cursors;
  Tensors slices;
  for (const Tensor& each : sequences) {
    const Address start = address(each);
    Tensor& slice = slices.emplace_back(in_new_slot(without_axis(each, 0)));
    slice.offset = 0;
    cursors.push_back(
        {.slot = slice.buffer->slot, .start = start, .step = each.strides[0] * size_of(each.type)});
  }
  const auto round = std::make_shared<std::size_t>();
  launch(1, [round](std::size_t) { *round = 0; });
  const std::size_t first = plan_.sequence.size();
  launch(1, [=](std::size_t) {
    const std::size_t index = backward ? length - 1 - *round : *round;
    for (const Cursor& cursor : cursors)
      cursor.slot->data = cursor.start.get() + (index * cursor.step);
    ++*round;
  });
  body(slices);
  const std::size_t count = plan_.sequence.size() - first;
  for (std::size_t i = 0; i < (length - 1) * count; ++i)
    plan_.sequence.push_back(plan_.sequence[first + i]);
}

}  // namespace mezzo::provider
