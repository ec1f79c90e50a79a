#include "provider/ops/matmul.h"

#include <algorithm>
#include <array>
#include <format>

#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

using kernels::Matrices;
using kernels::Scratch;

Tensor with_axis(Tensor tensor, std::ptrdiff_t axis) {
  tensor.shape.insert(tensor.shape.begin() + axis, 1);
  tensor.strides.insert(tensor.strides.begin() + axis, 0);
  return tensor;
}

Shape all_but_last(const Shape& shape, std::size_t dropped) {
  return {shape.begin(),
          shape.end() - static_cast<std::ptrdiff_t>(std::min(dropped, shape.size()))};
}

// A vector is a row on the left and a column on the right, and that axis is not in the result.
Source result_of(const Shape& left, const Shape& right) {
  if (left.empty() || right.empty() ||
      left.back() != right[std::max<std::size_t>(right.size(), 2) - 2]) {
    throw InputError(
        std::format("the shapes {} and {} cannot be multiplied", text_of(left), text_of(right)));
  }
  Source source = {.shape = broadcast(all_but_last(left, 2), all_but_last(right, 2))};
  if (left.size() > 1) source.shape.push_back(left[left.size() - 2]);
  if (right.size() > 1) source.columns = source.shape.emplace_back(right.back());
  source.order = row_major(source.shape.size());
  return source;
}

// The matrices of an operand, broadcast to a batch.
struct Stack {
  Tensor tensor;
  Shape batch;

  [[nodiscard]] Matrices at(std::size_t matrix, std::size_t row, std::size_t column) const {
    const Matrices first = matrix_of(tensor);
    std::size_t offset = first.offset(0, row, column);
    for (std::size_t axis = batch.size(); axis-- > 0; matrix /= batch[axis]) {
      offset += matrix % batch[axis] * broadcast_stride(tensor, batch.size() + 2, axis);
    }
    return first.advanced(offset);
  }
};

Product product_of(const Stack& left, std::size_t columns) {
  const Shape& shape = left.tensor.shape;
  const std::size_t depth = shape.back();
  const auto rows = [&left, depth](const Range& range, Scratch& scratch) -> LeftRows {
    const Matrices from = left.at(range.matrix, range.first, 0);
    if (from.dtype == Dtype::bf16 && from.column_stride == 1) {
      return {.data = static_cast<const std::uint16_t*>(from.data), .pitch = from.row_stride};
    }
    std::uint16_t* to = halves(scratch, range.count * depth);
    kernels::gather_rows(from, range.count, depth, to);
    return {.data = to, .pitch = depth};
  };
  return {.batch = count_of(left.batch),
          .rows = shape[shape.size() - 2],
          .columns = columns,
          .depth = depth,
          .left = rows};
}

// Packing would cost as much as the product, so this reads the right operand where it lies.
void gemv(const Host& host, const Product& product, const Stack& left, const Stack& right,
          const Sink& sink) {
  constexpr std::size_t kWidth = 1024;
  constexpr std::size_t kWorthThreads = std::size_t{1} << 15;
  const std::size_t across = kernels::divide_up(product.columns, kWidth);
  const bool alone = product.batch * product.columns * product.depth < kWorthThreads;
  const auto multiply_part = [&](std::size_t task) {
    const std::size_t matrix = task / across;
    const std::size_t column = task % across * kWidth;
    const std::size_t columns = std::min(kWidth, product.columns - column);
    Scratch scratch;
    float* sums = scratch.floats(product.rows * columns);
    kernels::multiply({.rows = product.rows,
                       .columns = columns,
                       .depth = product.depth,
                       .left = left.at(matrix, 0, 0),
                       .right = right.at(matrix, 0, column),
                       .result = {.data = sums}},
                      {});
    sink({.row = matrix * product.rows,
          .column = column,
          .rows = product.rows,
          .columns = columns,
          .data = sums,
          .pitch = columns});
  };
  kernels::for_each_task(alone ? kernels::Threads() : host.threads, product.batch * across,
                         multiply_part);
}

void multiply_stacks(const Host& host, const Stack& left, const Stack& right, const Sink& sink) {
  Product product = product_of(left, right.tensor.shape.back());
  product.right = [&](const Range& range, Scratch& scratch) {
    std::uint16_t* to = halves(scratch, kernels::packed_size(product.depth, range.count));
    kernels::pack(right.at(range.matrix, 0, range.first), product.depth, range.count, to);
    return to;
  };
  product.rows <= kMostGemvRows ? gemv(host, product, left, right, sink)
                                : multiply(host, product, sink);
}

// All the rows that meet one matrix are one product.
Tensor as_one_matrix(const Host& host, const Tensor& left) {
  return reshaped(host, left, {count_of(all_but_last(left.shape, 1)), left.shape.back()});
}

}  // namespace

Weight::Weight(const Tensor& matrix)
    : shape(matrix.shape), packed(loading_host(), with_axis(matrix, 0)) {}

Source matmul(const Host& host, const Tensor& left, const Weight& right) {
  Source source = result_of(left.shape, right.shape);
  source.produce = [&host, &right,
                    rows = Stack{.tensor = as_one_matrix(host, left)}](const Sink& sink) {
    Product product = product_of(rows, right.shape[1]);
    product.right = [&](const Range& range, Scratch&) {
      return right.packed.panels(0, range.first);
    };
    multiply(host, product, sink);
  };
  return source;
}

Source matmul(const Host& host, const Tensor& left, const Tensor& right) {
  Source source = result_of(left.shape, right.shape);
  Stack first = {.tensor = left.rank() == 1 ? with_axis(left, 0) : left};
  Stack second = {.tensor = right.rank() == 1 ? with_axis(right, 1) : right};
  if (second.tensor.rank() == 2) first.tensor = as_one_matrix(host, left);
  first.batch = second.batch =
      broadcast(all_but_last(first.tensor.shape, 2), all_but_last(second.tensor.shape, 2));
  source.produce = [&host, first = std::move(first), second = std::move(second)](const Sink& sink) {
    multiply_stacks(host, first, second, sink);
  };
  return source;
}

}  // namespace mezzo::provider
