#include "provider/ops/reductions.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;
using kernels::Reduction;
using Do = kernels::Operation;

// As [outer, reduced, inner], if its reduced axes are neighbours in `order`.
std::optional<Tensor> folded(const Tensor& x, const Axes& axes, const Order& order) {
  Shape sizes = {1, 1, 1};
  std::size_t part = 0;
  for (const std::size_t axis : order) {
    if (x.shape[axis] == 1) continue;
    if (axes[axis] && part == 2) return std::nullopt;
    if (axes[axis] != (part == 1)) ++part;
    sizes[part] *= x.shape[axis];
  }
  auto view = viewed(permuted(x, order), sizes);
  const bool is_contiguous =
      view && (view->strides[sizes[2] > 1 ? 2 : 1] == 1 || sizes[1] * sizes[2] == 1);
  return is_contiguous ? view : std::nullopt;
}

// To [outer, chunks, inner], from chunks that are short enough for the cache and for fp32's digits.
Tensor reduce_chunks(Planner& planner, const Tensor& x, Reduction reduction,
                     const Tensor& centers) {
  const bool has_columns = x.shape[2] > 1;
  const std::size_t depth = x.shape[1];
  const std::size_t length = std::clamp<std::size_t>(depth, 1, has_columns ? 256 : 4096);
  const std::size_t chunks = std::max<std::size_t>(divide_up(depth, length), 1);
  // With no inner axis, the outer one has the columns.
  const std::size_t columns = x.shape[has_columns ? 2 : 0];
  const Address from = planner.address(x);
  const Address middle = centers.buffer ? planner.address(centers) : Address();
  Tensor result = planner.allocate(Element::fp32, {x.shape[0], chunks, x.shape[2]},
                                   has_columns ? Order{0, 1, 2} : Order{1, 0, 2});
  const Blocks blocks(
      (has_columns ? x.shape[0] : 1) * chunks, count_of(result.shape) == 0 ? 0 : columns,
      has_columns ? kernels::divide_up(2048, length) * 16 : divide_up(1 << 15, length));
  const kernels::Matrices layout = {.dtype = x.dtype(),
                                    .batch_stride = x.strides[0],
                                    .row_stride = x.strides[1],
                                    .column_stride = x.strides[has_columns ? 2 : 0]};
  planner.launch(blocks.tasks(), [=, to = planner.address(result)](std::size_t task) {
    const Block block = blocks.at(task);
    kernels::Matrices numbers = layout;
    numbers.data = from.get();
    for (std::size_t row = block.row; row < block.row + block.rows; ++row) {
      const std::size_t first = row % chunks * length;
      kernels::reduce_columns(
          reduction, numbers.advanced(numbers.offset(row / chunks, first, block.column)),
          std::min(length, depth - first), block.columns,
          middle.base == nullptr ? nullptr
                                 : middle.get<float>() + (row / chunks * columns) + block.column,
          to.get<float>() + (row * columns) + block.column);
    }
  });
  return result;
}

enum class Finish : std::uint8_t { nothing, mean, root };

template <Reduction kReduction, Finish kFinish = Finish::nothing>
void reduce(Call& call) {
  const Integers given = call.integers(1, "axes");
  Tensor x = call.take(0);
  Axes axes(x.rank(), given.empty() && call.attributes.integer("noop_with_empty_axes") == 0);
  for (const std::int64_t axis : given) axes[axis_in(axis, x.rank())] = true;
  x = kFinish == Finish::mean ? mean_of(call.planner, std::move(x), axes)
                              : reduced(call.planner, std::move(x), axes, kReduction);
  if (kFinish == Finish::root) x = call.apply(Do::square_root, std::move(x));
  for (std::size_t axis = axes.size(); axis-- > 0 && call.attributes.integer("keepdims", 1) == 0;) {
    if (axes[axis]) x = without_axis(std::move(x), axis);
  }
  call.give(std::move(x));
}

}  // namespace

Axes trailing_axes(std::size_t rank, std::size_t first) {
  Axes axes(rank, true);
  std::fill_n(axes.begin(), std::min(first, rank), false);
  return axes;
}

std::size_t count_along(const Shape& shape, const Axes& axes) {
  std::size_t count = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) count *= axes[axis] ? shape[axis] : 1;
  return count;
}

Tensor reduced(Planner& planner, Tensor x, const Axes& axes, Reduction reduction,
               const Tensor& centers) {
  Order order = order_of(x);
  Shape shape = x.shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = axes[axis] ? 1 : shape[axis];
  std::optional<Tensor> parts = folded(x, axes, order);
  if (!parts) {
    const Element type = x.type;
    std::ranges::stable_partition(order, [&](std::size_t axis) { return !axes[axis]; });
    x = arranged(planner, std::move(x), type, order);
    parts = viewed(permuted(x, order), {count_of(shape), count_along(x.shape, axes), 1});
    if (!parts)
      throw std::logic_error("a tensor that was arranged for a reduction has no such view");
  }
  Tensor result =
      reduce_chunks(planner, *parts, reduction,
                    centers.buffer ? arranged(planner, centers, Element::fp32, order) : Tensor());
  while (result.shape[1] > 1) {
    if (result.shape[2] == 1) result = permuted(std::move(result), {2, 1, 0});
    result = reduce_chunks(planner, result,
                           reduction == Reduction::sum_of_squares ? Reduction::sum : reduction, {});
  }
  Tensor kept = dense_tensor(Element::fp32, shape, order);
  kept.buffer = std::move(result.buffer);
  return kept;
}

Tensor mean_of(Planner& planner, Tensor x, const Axes& axes) {
  const auto count = static_cast<float>(std::max<std::size_t>(count_along(x.shape, axes), 1));
  return apply(planner, Do::divide, reduced(planner, std::move(x), axes, Reduction::sum), count);
}

std::span<const Op> reduction_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"ReduceL2", "fi", reduce<Reduction::sum_of_squares, Finish::root>},
      {"ReduceMax", "fi", reduce<Reduction::max>},
      {"ReduceMean", "fi", reduce<Reduction::sum, Finish::mean>},
      {"ReduceMin", "fi", reduce<Reduction::min>},
      {"ReduceSum", "fi", reduce<Reduction::sum>},
      {"ReduceSumSquare", "fi", reduce<Reduction::sum_of_squares>},
  });
  return kOps;
}

}  // namespace mezzo::provider
