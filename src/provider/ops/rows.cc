#include "provider/ops/rows.h"

#include <algorithm>

namespace mezzo::provider {
namespace {

using kernels::RowReduction;

// The axes from `first` on are a row.
Tensor as_rows(const Host& host, const Tensor& tensor, std::size_t first) {
  const auto split = tensor.shape.begin() + static_cast<std::ptrdiff_t>(first);
  return reshaped(
      host, tensor,
      {count_of(Shape(tensor.shape.begin(), split)), count_of(Shape(split, tensor.shape.end()))});
}

// A reduced row may be several rows of the source.
Source reduced(const Host& host, Source source, Tensor matrix, RowReduction reduction,
               float epsilon) {
  source.produce = [=, &host, columns = source.columns,
                    matrix = std::move(matrix)](const Sink& sink) {
    constexpr std::size_t kWorthTask = std::size_t{1} << 13;
    const std::size_t rows = matrix.shape[0];
    const std::size_t width = std::max<std::size_t>(matrix.shape[1], 1);
    const bool shrinks = reduction == RowReduction::mean;
    const std::size_t parts = shrinks ? 1 : width / columns;
    const std::size_t run = kernels::divide_up(kWorthTask, width);
    const kernels::Matrices from = matrix_of(matrix);
    kernels::for_each_task(host.threads, kernels::divide_up(rows, run), [&](std::size_t task) {
      const std::size_t count = std::min(run, rows - (task * run));
      kernels::Scratch scratch;
      float* results = scratch.floats(count * width);
      kernels::reduce_rows(reduction, from.advanced(from.offset(0, task * run, 0)), count,
                           matrix.shape[1], epsilon, results);
      sink({.row = task * run * parts,
            .rows = count * parts,
            .columns = columns,
            .data = results,
            .pitch = shrinks ? width : columns});
    });
  };
  return source;
}

}  // namespace

Source softmax(const Host& host, const Tensor& input, std::int64_t axis) {
  const std::size_t along = axis_in(axis, input.rank());
  Source source = {.shape = input.shape, .order = order_of(input), .columns = input.shape[along]};
  std::erase(source.order, along);
  source.order.push_back(along);
  Tensor rows = as_rows(host, permuted(input, source.order), input.rank() - 1);
  return reduced(host, std::move(source), std::move(rows), RowReduction::softmax, 0);
}

Source reduce_trailing_axes(const Host& host, const Tensor& input, RowReduction reduction,
                            std::int64_t axis, float epsilon) {
  Tensor rows = as_rows(host, input, axis_in(axis, input.rank()));
  return reduced(
      host, {.shape = input.shape, .order = row_major(input.rank()), .columns = input.shape.back()},
      std::move(rows), reduction, epsilon);
}

Source mean_of_last_axis(const Host& host, const Tensor& input, bool keeps_axis) {
  Tensor rows = as_rows(host, input, axis_in(-1, input.rank()));
  Source source = {.shape = input.shape};
  source.shape.pop_back();
  if (keeps_axis) source.shape.push_back(1);
  source.order = row_major(source.shape.size());
  return reduced(host, std::move(source), std::move(rows), RowReduction::mean, 0);
}

}  // namespace mezzo::provider
