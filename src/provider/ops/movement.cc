// Ops that copy numbers to other places.

#include "provider/ops/movement.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

std::size_t index_in(std::int64_t index, std::size_t size) {
  const auto count = static_cast<std::int64_t>(size);
  if (index < -count || index >= count)
    throw InputError(std::format("the index {} lies outside an axis of {} elements", index, size));
  return index < 0 ? index + count : index;
}

void concat(Call& call) {
  const std::size_t axis = axis_in(call.attributes.integer("axis"), call.inputs[0].rank());
  call.give(concatenated(call.planner, std::move(call.inputs), axis));
}

void gather(Call& call) {
  const std::size_t axis = axis_in(call.attributes.integer("axis"), call.inputs[0].rank());
  call.give(gathered(call.planner, call.take(0), axis, call.inputs[1]));
}

Margins margins_of(Call& call) {
  const std::size_t rank = call.inputs[0].rank();
  const Integers pads = call.integers(1);
  const Order all = row_major(rank);
  const Integers axes = call.has(3) ? call.integers(3) : Integers(all.begin(), all.end());
  constexpr std::int64_t kMost = std::int64_t{1} << 40;
  if (pads.size() != 2 * axes.size() ||
      std::ranges::any_of(pads, [](std::int64_t pad) { return pad < -kMost || pad > kMost; })) {
    throw InputError(
        std::format("it needs two pads of a sensible size for each of {} axes", axes.size()));
  }
  Margins margins(rank);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    margins.before[axis_in(axes[i], rank)] = pads[i];
    margins.after[axis_in(axes[i], rank)] = pads[axes.size() + i];
  }
  return margins;
}

// What a negative pad cuts off is gone before the other side is padded.
AxisMap map_of(const std::string& mode, std::int64_t size, std::int64_t before,
               std::int64_t after) {
  if (before == 0 && after == 0) return std::nullopt;
  const std::int64_t cut = std::max<std::int64_t>(-before, 0);
  const std::int64_t kept = size - cut + std::min<std::int64_t>(after, 0);
  if (kept <= 0)
    throw InputError(std::format("the mode \"{}\" cannot pad an axis that has no elements", mode));
  const std::int64_t period = mode == "wrap" ? kept : std::max<std::int64_t>(2 * (kept - 1), 1);
  std::vector<std::int64_t> map;
  for (std::int64_t i = -before - cut; i < size + after - cut; ++i) {
    const std::int64_t wrapped = ((i % period) + period) % period;
    const std::int64_t mirrored = wrapped < kept ? wrapped : period - wrapped;
    map.push_back(cut + (mode == "edge" ? std::clamp<std::int64_t>(i, 0, kept - 1) : mirrored));
  }
  return map;
}

bool is_zero(const Tensor& value) {
  return is_known(value) && number_at(value.buffer->data, value.type, value.offset) == 0;
}

void pad(Call& call) {
  const Margins margins = margins_of(call);
  const std::string mode = call.attributes.text("mode", "constant");
  Tensor x = call.take(0);
  if (mode != "constant") {
    std::vector<AxisMap> maps;
    maps.reserve(x.rank());
    for (std::size_t i = 0; i < x.rank(); ++i)
      maps.push_back(
          map_of(mode, static_cast<std::int64_t>(x.shape[i]), margins.before[i], margins.after[i]));
    call.give(remapped(call.planner, std::move(x), maps));
    return;
  }
  const bool has_value =
      call.has(2) && count_of(call.inputs[2].shape) == 1 && !is_zero(call.inputs[2]);
  call.give(
      padded_with(call.planner, std::move(x), margins,
                  has_value ? Argument(reshaped(call.planner, call.take(2), {})) : Argument(0.0F)));
}

void tile(Call& call) {
  const Integers repeats = call.integers(1);
  Tensor x = call.take(0);
  if (repeats.size() != x.rank() ||
      std::ranges::any_of(repeats, [](std::int64_t n) { return n < 0; })) {
    throw InputError(
        std::format("it needs a count for each axis of the shape {}", text_of(x.shape)));
  }
  Shape shape = x.shape;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    x = with_axis(std::move(x), axis);
    x.shape[axis] = repeats[axis];
    shape[axis] = count_of({shape[axis], x.shape[axis]});
  }
  call.give(reshaped(call.planner, std::move(x), shape));
}

std::size_t block_size(const Call& call) {
  const std::int64_t size = call.attributes.integer("blocksize");
  if (call.inputs[0].rank() != 4 || size < 1)
    throw InputError("it needs images with 4 axes, and a block of 1 or more");
  return size;
}

// Both keep the channels last.
void depth_to_space(Call& call) {
  const std::size_t block = block_size(call);
  const Shape in = call.inputs[0].shape;
  const std::size_t channels = in[1] / block / block;
  Tensor x =
      call.attributes.text("mode") == "CRD"
          ? permuted(unflattened(call.take(0), 1, {channels, block, block}), {0, 4, 2, 5, 3, 1})
          : permuted(unflattened(call.take(0), 1, {block, block, channels}), {0, 4, 1, 5, 2, 3});
  call.give(permuted(
      reshaped(call.planner, std::move(x), {in[0], in[2] * block, in[3] * block, channels}),
      {0, 3, 1, 2}));
}

void space_to_depth(Call& call) {
  const std::size_t block = block_size(call);
  const Shape in = call.inputs[0].shape;
  Tensor x =
      unflattened(unflattened(call.take(0), 3, {in[3] / block, block}), 2, {in[2] / block, block});
  x = permuted(std::move(x), call.attributes.text("mode") == "CRD" ? Order{0, 2, 4, 1, 3, 5}
                                                                   : Order{0, 2, 4, 3, 5, 1});
  call.give(permuted(reshaped(call.planner, std::move(x),
                              {in[0], in[2] / block, in[3] / block, in[1] * block * block}),
                     {0, 3, 1, 2}));
}

}  // namespace

Tensor padded_with(Planner& planner, Tensor x, const Margins& margins, Argument value) {
  const Element type = x.type;
  const Order order = order_of(x);
  if (value.number == 0) return padded(planner, std::move(x), margins, type, order);
  const Tensor fill =
      value.number ? known_tensor<float>(Element::fp32, {}, {&*value.number, 1}) : value.tensor;
  return padded(planner, std::move(x), margins, type, order, fill);
}

Tensor gathered(Planner& planner, Tensor data, std::size_t axis, const Tensor& indices) {
  const std::size_t size = data.shape[axis];
  const std::size_t count = count_of(indices.shape);
  if (count == 1 && (is_known(indices) || planner.at_once)) {
    data = without_axis(std::move(data), axis,
                        index_in(integer_at(planner.read(indices), indices.type, 0), size));
    for (std::size_t i = 0; i < indices.rank(); ++i) data = with_axis(std::move(data), axis);
    return data;
  }
  const Element type = data.type;
  const Order order = row_major(data.rank());
  if (!is_dense(data, part_of(order, axis + 1, order.size())))
    data = arranged(planner, std::move(data), type, order);
  const Shape outer = part_of(data.shape, 0, axis);
  const Shape inner = part_of(data.shape, axis + 1, data.rank());
  Shape shape = outer;
  shape.insert(shape.end(), indices.shape.begin(), indices.shape.end());
  shape.insert(shape.end(), inner.begin(), inner.end());
  const Address from = planner.address(data);
  Tensor result = planner.allocate(type, shape, row_major(shape.size()));
  const Blocks blocks(count_of(outer) * count, count_of(inner));
  planner.launch(
      blocks.tasks(),
      [=, to = planner.address(result), list = planner.address(indices), list_type = indices.type,
       places = Offsets(indices.shape, indices.strides), starts = Offsets(outer, data.strides),
       stride = data.strides[axis], bytes = size_of(type)](std::size_t task) {
        const Block block = blocks.at(task);
        for (std::size_t row = block.row; row < block.row + block.rows; ++row) {
          const std::size_t index =
              index_in(integer_at(list.get(), list_type, places.at(row % count)), size);
          std::memcpy(
              to.get() + (((row * blocks.columns) + block.column) * bytes),
              from.get() + ((starts.at(row / count) + (index * stride) + block.column) * bytes),
              block.columns * bytes);
        }
      });
  return result;
}

std::span<const Op> movement_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"Concat", "a", concat, Role::moves},
      {"DepthToSpace", "f", depth_to_space},
      {"Gather", "ai", gather, Role::moves},
      {"Pad", "fifi", pad},
      {"SpaceToDepth", "f", space_to_depth},
      {"Tile", "fi", tile},
  });
  return kOps;
}

}  // namespace mezzo::provider
