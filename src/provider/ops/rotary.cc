#include "provider/ops/rotary.h"

#include <array>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/movement.h"

namespace mezzo::provider {
namespace {

using Do = kernels::Operation;

void rotate(Call& call, std::int64_t heads, Tensor cosines, Tensor sines) {
  const std::size_t rank = call.inputs[0].rank();
  if (const auto width = static_cast<std::size_t>(call.attributes.integer("rotary_embedding_dim"));
      width > 0 && cosines.rank() == 3 && cosines.shape == sines.shape) {
    const std::size_t half = std::min(width / 2, cosines.shape[2]);
    cosines = sliced(std::move(cosines), 2, 0, half);
    sines = sliced(std::move(sines), 2, 0, half);
  }
  Tensor result = rotated(call, split_heads(call.take(0), heads), cosines, sines,
                          call.attributes.integer("interleaved") != 0);
  call.give(rank == 4 ? std::move(result) : join_heads(call.planner, std::move(result)));
}

void rotary_embedding(Call& call) {
  const auto table = [&](std::size_t index) {
    return call.has(3) && call.inputs[index].rank() > 0
               ? gathered(call.planner, call.take(index), 0, call.inputs[3])
               : call.take(index);
  };
  rotate(call, call.attributes.integer("num_heads"), table(1), table(2));
}

// One position stands for that of the first token.
void fused_rotary_embedding(Call& call) {
  const Shape shape = call.inputs[0].shape;
  if (shape.size() < 3 || call.inputs.size() < 4 || call.inputs[2].rank() != 2 ||
      call.inputs[2].shape[1] == 0 || call.inputs[3].rank() != 2) {
    throw InputError("it needs an input with 3 or 4 axes, positions, and tables with 2 axes");
  }
  std::int64_t heads = call.attributes.integer("num_heads");
  if (heads == 0) heads = static_cast<std::int64_t>(shape.back() / (2 * call.inputs[2].shape[1]));
  const Tensor& positions = call.inputs[1];
  const auto table = [&](std::size_t index) {
    return count_of(positions.shape) == 1 && positions.rank() < 2
               ? rows_from(call.inputs[index], call.integers(1)[0], shape[shape.size() - 2])
               : gathered(call.planner, call.take(index), 0, positions);
  };
  rotate(call, heads, table(2), table(3));
}

}  // namespace

Tensor split_heads(Tensor x, std::int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1)
    throw InputError(
        std::format("the shape {} cannot be split into {} heads", text_of(x.shape), heads));
  const Shape sizes = {static_cast<std::size_t>(heads), x.shape[2] / heads};
  return permuted(unflattened(std::move(x), 2, sizes), {0, 2, 1, 3});
}

Tensor join_heads(Planner& planner, Tensor x) {
  const Shape shape = {x.shape[0], x.shape[2], x.shape[1] * x.shape[3]};
  return reshaped(planner, permuted(std::move(x), {0, 2, 1, 3}), shape);
}

Tensor rows_from(const Tensor& table, std::int64_t first, std::size_t length) {
  if (table.rank() != 2 || first < 0 || first + length > table.shape[0]) {
    throw InputError(std::format("a table of shape {} lacks {} positions from {} on",
                                 text_of(table.shape), length, first));
  }
  return with_axis(sliced(table, 0, first, length), 0);
}

Tensor rotated(Call& call, const Tensor& x, const Tensor& cosines, const Tensor& sines,
               bool is_interleaved) {
  if (cosines.rank() != 3 || cosines.shape != sines.shape || 2 * cosines.shape[2] > x.shape[3]) {
    throw InputError(
        std::format("cosines of shape {} and sines of shape {} cannot turn heads of shape {}",
                    text_of(cosines.shape), text_of(sines.shape), text_of(x.shape)));
  }
  const std::size_t half = cosines.shape[2];
  const auto part = [&](const Tensor& whole, std::size_t index) {
    Tensor turning = sliced(whole, 3, 0, 2 * half);
    return is_interleaved ? without_axis(unflattened(std::move(turning), 3, {half, 2}), 4, index)
                          : sliced(std::move(turning), 3, index * half, half);
  };
  const auto times = [&](std::size_t index, const Tensor& table) {
    return adjusted(call, Do::multiply, part(x, index), with_axis(table, 1));
  };
  call.planner.address(x);
  Tensor result = call.planner.allocate(x.type, x.shape, order_of(x));
  copy(call.planner, call.apply(Do::subtract, times(0, cosines), times(1, sines)), part(result, 0));
  copy(call.planner, call.apply(Do::add, times(0, sines), times(1, cosines)), part(result, 1));
  const std::size_t rest = x.shape[3] - (2 * half);
  copy(call.planner, sliced(x, 3, 2 * half, rest), sliced(result, 3, 2 * half, rest));
  return result;
}

std::span<const Op> rotary_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"RotaryEmbedding", "fffi", rotary_embedding},
      {"com.microsoft::RotaryEmbedding", "fif", fused_rotary_embedding, Role::computes, "f-",
       [](const Attributes& attributes) { return attributes.integer("is_packed_batching") == 0; }},
  });
  return kOps;
}

}  // namespace mezzo::provider
