#include <algorithm>
#include <array>

#include "kernels/gemm/packed.h"
#include "kernels/transpose.h"
#include "provider/program/copy.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;

// Both with as few axes as can be: last the contiguous one of `to`, and before it that of `from`.
std::array<Tensor, 2> as_matrices(Tensor from, const Tensor& to) {
  const Order order = order_of(to);
  from.shape = to.shape;
  std::array tensors = {permuted(std::move(from), order), permuted(to, order)};
  const Grid grid(tensors[0].shape, tensors, false);
  Order axes = row_major(grid.sizes.size());
  std::iter_swap(axes.begin() + 1, std::ranges::find_if(axes, [&](std::size_t axis) {
                   return grid.stride(axis, 0) == 1;
                 }));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    tensors.at(i).shape.clear();
    tensors.at(i).strides.clear();
    for (std::size_t j = axes.size(); j-- > 0;) {
      tensors.at(i).shape.push_back(grid.sizes[axes[j]]);
      tensors.at(i).strides.push_back(grid.stride(axes[j], i));
    }
  }
  return tensors;
}

struct Transposer {
  Address address;
  kernels::Matrices layout;
  Offsets matrices;
  std::size_t rows;
  std::size_t columns;
  std::size_t missing;  // Columns that get zeros.
  std::size_t pitch;
  std::size_t height;
  bool is_flat;  // The sink takes each matrix as one row.

  [[nodiscard]] std::size_t down() const { return divide_up(rows, height); }
  [[nodiscard]] std::size_t across() const { return divide_up(columns, pitch); }

  void operator()(std::size_t first, std::size_t end, const Sink& sink) const {
    kernels::Scratch scratch;
    float* turned = scratch.floats(height * pitch);
    kernels::Matrices from = layout;
    from.data = address.get();
    for (std::size_t i = first; i < end; ++i) {
      const std::size_t index = i / across() / down();
      const std::size_t row = i / across() % down() * height;
      const std::size_t column = i % across() * pitch;
      const Block block = {.row = (index * rows) + row,
                           .column = column,
                           .rows = std::min(height, rows - row),
                           .columns = std::min(pitch, columns - column),
                           .data = turned};
      kernels::transpose({.from = from.advanced(matrices.at(index) + from.offset(0, row, column)),
                          .rows = block.rows,
                          .columns = block.columns - missing,
                          .to = turned,
                          .pitch = pitch});
      sink(is_flat ? Block{.row = index,
                           .column = row * pitch,
                           .rows = 1,
                           .columns = block.rows * pitch,
                           .data = turned}
                   : block);
    }
  }
};

}  // namespace

void copy_crossing(Planner& planner, const Tensor& from, const Tensor& to) {
  auto [source, target] = as_matrices(from, to);
  const std::size_t outer = target.rank() - 2;
  const std::size_t last = order_of(to).back();
  const std::size_t pitch = kernels::round_up(std::min<std::size_t>(target.shape.back(), 64), 4);
  const Transposer transposer = {
      .address = planner.address(from),
      .layout = {.dtype = from.dtype(), .row_stride = 1, .column_stride = source.strides.back()},
      .matrices = Offsets(part_of(source.shape, 0, outer), source.strides),
      .rows = target.shape[outer],
      .columns = target.shape.back(),
      .missing = to.shape[last] - from.shape[last],
      .pitch = pitch,
      .height = kernels::round_up(4096 / pitch, 16),
      .is_flat = target.shape.back() == pitch && target.strides[outer] == pitch};
  Shape shape = part_of(target.shape, 0, outer);
  const std::size_t blocks = count_of(shape) * transposer.down() * transposer.across();
  const std::size_t run = divide_up(8192, std::min(transposer.rows, transposer.height) * pitch);
  if (transposer.is_flat) shape.push_back(transposer.rows * pitch);
  if (transposer.is_flat) target = reshaped(planner, std::move(target), shape);
  const auto produce = [=](std::size_t task, const Sink& sink) {
    transposer(task * run, std::min((task + 1) * run, blocks), sink);
  };
  store(planner,
        from_source({.sizes = target.shape,
                     .pitch = pitch,
                     .tasks = divide_up(blocks, run),
                     .produce = produce,
                     .reads = {from}},
                    target.shape, row_major(target.rank())),
        target);
}

}  // namespace mezzo::provider
