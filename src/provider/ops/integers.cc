#include "provider/ops/integers.h"

#include <algorithm>
#include <cstring>

#include "mezzo/error.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

using kernels::Operation;

void check_division(std::int64_t divisor) {
  if (divisor == 0) throw InputError("it divides an integer by zero");
}

// Sums and products wrap around, as in the CPU provider.
std::int64_t result_of(Operation operation, std::int64_t a, std::int64_t b, std::int64_t c) {
  const auto wrapping = [&](auto function) {
    return static_cast<std::int64_t>(
        function(static_cast<std::uint64_t>(a), static_cast<std::uint64_t>(b)));
  };
  switch (operation) {
    case Operation::add:
      return wrapping(std::plus());
    case Operation::subtract:
      return wrapping(std::minus());
    case Operation::multiply:
      return wrapping(std::multiplies());
    case Operation::divide:
      check_division(b);
      return b == -1 ? wrapping(std::multiplies()) : a / b;
    case Operation::max:
      return std::max(a, b);
    case Operation::min:
      return std::min(a, b);
    case Operation::equal:
      return a == b ? 1 : 0;
    case Operation::less:
      return a < b ? 1 : 0;
    case Operation::less_or_equal:
      return a <= b ? 1 : 0;
    case Operation::select:
      return a != 0 ? b : c;
    default:
      throw std::logic_error("mezzo's provider lacks that operation on integers");
  }
}

void put(std::byte* data, Element type, std::size_t index, std::int64_t value) {
  const auto as = [&](auto number) {
    std::memcpy(data + (index * sizeof(number)), &number, sizeof(number));
  };
  if (type == Element::int64) as(value);
  if (type == Element::int32) as(static_cast<std::int32_t>(value));
  if (type == Element::boolean) as(value != 0);
  if (type == Element::fp32) as(static_cast<float>(value));
}

void shape(Call& call) {
  const Shape& sizes = call.inputs[0].shape;
  const auto rank = static_cast<std::int64_t>(sizes.size());
  const auto bounded = [&](std::int64_t axis) {
    return std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const std::int64_t first = bounded(call.attributes.integer("start"));
  const std::int64_t end = std::max(first, bounded(call.attributes.integer("end", rank)));
  call.give(integer_tensor({static_cast<std::size_t>(end - first)},
                           {sizes.begin() + first, sizes.begin() + end}));
}

void size(Call& call) {
  call.give(integer_tensor({}, {static_cast<std::int64_t>(count_of(call.inputs[0].shape))}));
}

void modulo(Call& call) {
  const Shape shape = broadcast(call.inputs[0].shape, call.inputs[1].shape);
  Integers values = integers_of(call.planner, expanded(call.take(0), shape));
  const Integers divisors = integers_of(call.planner, expanded(call.take(1), shape));
  const bool truncates = call.attributes.integer("fmod") != 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    check_division(divisors[i]);
    values[i] = divisors[i] == -1 ? 0 : values[i] % divisors[i];
    if (!truncates && values[i] != 0 && (values[i] < 0) != (divisors[i] < 0))
      values[i] += divisors[i];
  }
  call.give(integer_tensor(shape, values));
}

}  // namespace

Integers integers_of(Planner& planner, const Tensor& tensor) {
  const std::byte* data = planner.read(tensor);
  const Offsets offsets(tensor.shape, tensor.strides);
  Integers values(count_of(tensor.shape));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = integer_at(data, tensor.type, offsets.at(i));
  return values;
}

Tensor integer_tensor(const Shape& shape, const Integers& values) {
  return known_tensor(Element::int64, shape, std::span(values.data(), values.size()));
}

Tensor apply_to_integers(Planner& planner, Operation operation,
                         const std::array<Argument, 3>& arguments) {
  Shape shape;
  for (const Argument& argument : arguments) shape = broadcast(shape, argument.tensor.shape);
  std::array<Integers, 3> operands;
  std::ranges::transform(arguments, operands.begin(), [&](const Argument& argument) {
    return argument.tensor.buffer
               ? integers_of(planner, expanded(argument.tensor, shape))
               : Integers(count_of(shape), static_cast<std::int64_t>(argument.number.value_or(0)));
  });
  auto& [a, b, c] = operands;
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = result_of(operation, a[i], b[i], c[i]);
  return integer_tensor(shape, a);
}

Tensor converted(Planner& planner, Tensor tensor, Element type, bool rounds) {
  if (tensor.type == type) return tensor;
  if (!is_integer(tensor.type) && !is_integer(type))
    return retyped(planner, std::move(tensor), type, rounds);
  Tensor result = planner.allocate(type == Element::bf16 ? Element::fp32 : type, tensor.shape,
                                   row_major(tensor.rank()));
  const Blocks blocks(1, count_of(tensor.shape));
  planner.launch(blocks.tasks(),
                 [blocks, from = planner.address(tensor), to = planner.address(result),
                  from_type = tensor.type, to_type = result.type,
                  offsets = Offsets(tensor.shape, tensor.strides)](std::size_t task) {
                   const Block block = blocks.at(task);
                   for (std::size_t i = block.column; i < block.column + block.columns; ++i) {
                     put(to.get(), to_type, i, integer_at(from.get(), from_type, offsets.at(i)));
                   }
                 });
  return converted(planner, std::move(result), type, rounds);
}

Tensor positions(std::int64_t first, std::size_t count) {
  Tensor tensor = known_tensor(Element::fp32, {count});
  for (std::size_t i = 0; i < count; ++i)
    put(tensor.buffer->data, tensor.type, i, first + static_cast<std::int64_t>(i));
  return tensor;
}

std::span<const Op> integer_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"Mod", "i", modulo},
      {"Shape", "*", shape, Role::moves},
      {"Size", "*", size, Role::moves},
  });
  return kOps;
}

}  // namespace mezzo::provider
