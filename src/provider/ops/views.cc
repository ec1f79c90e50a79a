// Ops that only change strides, unless those cannot describe the result.

#include <algorithm>
#include <array>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/integers.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

[[noreturn]] void refuse(const Tensor& input, const char* action, const Integers& list) {
  std::string text;
  for (const std::int64_t number : list)
    text += (text.empty() ? "" : ", ") + std::to_string(number);
  throw InputError(
      std::format("a tensor of shape {} cannot be {} [{}]", text_of(input.shape), action, text));
}

void reshape(Call& call) {
  const Integers sizes = call.integers(1);
  const Tensor& input = call.inputs[0];
  const bool allows_zero = call.attributes.integer("allowzero") != 0;
  Shape shape;
  std::optional<std::size_t> open;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const bool copies = sizes[i] == 0 && !allows_zero;
    if (sizes[i] < -1 || (sizes[i] == -1 && open) || (copies && i >= input.rank())) {
      refuse(input, "reshaped to", sizes);
    }
    if (sizes[i] == -1) open = i;
    shape.push_back(copies ? input.shape[i] : std::abs(sizes[i]));
  }
  const std::size_t count = count_of(input.shape);
  const std::size_t known = count_of(shape);
  if (open && known > 0) shape[*open] = count / known;
  if (open && known == 0) {
    // As the CPU provider does: the axes that are empty on both sides cancel out.
    const auto filled = [](Shape sizes) {
      std::ranges::replace(sizes, 0, 1);
      return count_of(sizes);
    };
    shape[*open] = filled(input.shape) / filled(shape);
  }
  if (count_of(shape) != count) refuse(input, "reshaped to", sizes);
  call.give(reshaped(call.planner, call.take(0), shape));
}

void flatten(Call& call) {
  const Shape shape = call.inputs[0].shape;
  const std::int64_t axis = call.attributes.integer("axis", 1);
  const std::size_t first = axis == std::ssize(shape) ? axis : axis_in(axis, shape.size());
  call.give(reshaped(
      call.planner, call.take(0),
      {count_of(part_of(shape, 0, first)), count_of(part_of(shape, first, shape.size()))}));
}

void transpose(Call& call) {
  const Integers axes = call.integers(1, "perm");
  const Order all = row_major(call.inputs[0].rank());
  const Order order =
      axes.empty() ? Order(all.rbegin(), all.rend()) : Order(axes.begin(), axes.end());
  if (!std::ranges::is_permutation(order, all)) refuse(call.inputs[0], "transposed by", axes);
  call.give(permuted(call.take(0), order));
}

Order sorted_axes(const Integers& given, std::size_t rank) {
  Order axes;
  for (const std::int64_t axis : given) axes.push_back(axis_in(axis, rank));
  std::ranges::sort(axes);
  return axes;
}

void squeeze(Call& call) {
  const Integers given = call.integers(1, "axes");
  Tensor x = call.take(0);
  const Order axes = sorted_axes(given, x.rank());
  for (std::size_t axis = x.rank(); axis-- > 0;) {
    if (given.empty() ? x.shape[axis] != 1 : !std::ranges::binary_search(axes, axis)) continue;
    if (x.shape[axis] != 1) refuse(x, "squeezed along", given);
    x = without_axis(std::move(x), axis);
  }
  call.give(std::move(x));
}

void unsqueeze(Call& call) {
  const Integers given = call.integers(1, "axes");
  Tensor x = call.take(0);
  const Order axes = sorted_axes(given, x.rank() + given.size());
  if (std::ranges::adjacent_find(axes) != axes.end()) refuse(x, "unsqueezed along", given);
  for (const std::size_t axis : axes) x = with_axis(std::move(x), axis);
  call.give(std::move(x));
}

void split(Call& call) {
  Integers sizes = call.integers(1, "split");
  const Tensor& input = call.inputs[0];
  const std::size_t parts = call.types.size();
  const std::size_t axis = axis_in(call.attributes.integer("axis"), input.rank());
  const auto length = static_cast<std::int64_t>(input.shape[axis]);
  if (sizes.empty()) {
    sizes.assign(parts, static_cast<std::int64_t>(kernels::divide_up(length, parts)));
    sizes.back() = length - ((std::ssize(sizes) - 1) * sizes.front());
  }
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > length - start) refuse(input, "split into", sizes);
    call.give(sliced(input, axis, start, size));
    start += size;
  }
  if (start != length || sizes.size() != parts) refuse(input, "split into", sizes);
}

Tensor stepped(Planner& planner, Tensor x, std::size_t axis, std::int64_t start, std::int64_t end,
               std::int64_t step) {
  const auto size = static_cast<std::int64_t>(x.shape[axis]);
  if (size == 0) return x;
  const auto bounded = [&](std::int64_t index, std::int64_t least) {
    return std::clamp(index < 0 ? index + size : index, least, step > 0 ? size : size - 1);
  };
  step = std::clamp(step, -size, size);
  start = bounded(start, 0);
  end = bounded(end, step > 0 ? 0 : -1);
  const std::size_t count = kernels::divide_up(
      std::max<std::int64_t>(step > 0 ? end - start : start - end, 0), std::abs(step));
  if (step > 0 || count <= 1) {
    x = sliced(std::move(x), axis, start, count);
    x.strides[axis] *= std::abs(step);
    return x;
  }
  std::vector<AxisMap> maps(x.rank());
  for (auto& map = maps[axis].emplace(); map.size() < count; start += step) map.push_back(start);
  return remapped(planner, std::move(x), maps);
}

void slice(Call& call) {
  const Integers starts = call.integers(1);
  const Integers ends = call.integers(2);
  const Integers axes = call.integers(3);
  const Integers steps = call.has(4) ? call.integers(4) : Integers(starts.size(), 1);
  Tensor x = call.take(0);
  if (ends.size() != starts.size() || steps.size() != starts.size() ||
      (!axes.empty() && axes.size() != starts.size()) || std::ranges::count(steps, 0) > 0) {
    refuse(x, "sliced with those ends and steps from", starts);
  }
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const std::size_t axis =
        axis_in(axes.empty() ? static_cast<std::int64_t>(i) : axes[i], x.rank());
    x = stepped(call.planner, std::move(x), axis, starts[i], ends[i], steps[i]);
  }
  call.give(std::move(x));
}

Shape shape_input(Call& call, std::size_t index) {
  const Integers sizes = call.integers(index);
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; }))
    refuse(call.inputs[0], "expanded to", sizes);
  return {sizes.begin(), sizes.end()};
}

void expand(Call& call) {
  const Shape shape = broadcast(call.inputs[0].shape, shape_input(call, 1));
  count_of(shape);
  call.give(expanded(call.take(0), shape));
}

void constant_of_shape(Call& call) {
  const Element type = call.types[0];
  const float number = call.attributes.number("value");
  const bool was_at_once = std::exchange(call.planner.at_once, true);
  const Tensor value =
      converted(call.planner,
                is_floating(type) ? known_tensor(Element::fp32, {}, std::span(&number, 1))
                                  : integer_tensor({}, {call.attributes.integer("value")}),
                type);
  call.planner.read(value);
  call.planner.at_once = was_at_once;
  const Shape shape = shape_input(call, 0);
  count_of(shape);
  call.give(expanded(value, shape));
}

}  // namespace

std::span<const Op> view_ops() {
  using enum Role;
  static constexpr auto kOps = std::to_array<Op>({
      {"ConstantOfShape", "i", constant_of_shape},
      {"Expand", "ai", expand},
      {"Flatten", "a", flatten, moves},
      {"Identity", "a", [](Call& call) { call.give(call.take(0)); }, moves},
      {"Reshape", "ai", reshape, moves},
      {"Slice", "ai", slice, moves},
      {"Split", "ai", split, moves, "a"},
      {"Squeeze", "ai", squeeze, moves},
      {"Transpose", "a", transpose, moves},
      {"Unsqueeze", "ai", unsqueeze, moves},
  });
  return kOps;
}

}  // namespace mezzo::provider
