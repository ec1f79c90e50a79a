#include "provider/program/sweep.h"

#include <algorithm>

namespace mezzo::provider {
namespace {

using kernels::divide_up;

struct Axis {
  std::size_t size;
  Shape strides;  // One for each tensor.
};

// From the inside out, and as few as describe all the tensors: columns, rows, and any others.
std::vector<Axis> axes_of(const Source& source, const std::vector<Tensor>& tensors) {
  const Axis single = {.size = 1, .strides = Shape(tensors.size())};
  const bool has_columns = static_cast<bool>(source.produce);
  std::vector<Axis> axes;
  if (has_columns && source.columns == 1) axes.push_back(single);
  for (std::size_t i = source.order.size(); i-- > 0;) {
    const std::size_t index = source.order[i];
    if (source.shape[index] == 1) continue;
    Axis axis = {.size = source.shape[index], .strides = Shape(tensors.size())};
    bool continues = axes.size() > (has_columns ? 1 : 0);
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      axis.strides[t] = broadcast_stride(tensors[t], source.shape.size(), index);
      continues = continues && axis.strides[t] == axes.back().strides[t] * axes.back().size;
    }
    if (continues) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(std::move(axis));
    }
  }
  if (axes.size() < 2) axes.resize(2, single);
  return axes;
}

void evaluate(const kernels::Formula& formula, const std::vector<Tensor>& tensors,
              const std::vector<Axis>& axes, const Block& block) {
  thread_local std::vector<kernels::Plane> planes;
  planes.resize(tensors.size() + 1);
  for (std::size_t done = 0; done < block.rows;) {
    const std::size_t row = block.row + done;
    planes[0] = {
        .data = block.data + (done * block.pitch), .row_stride = block.pitch, .column_stride = 1};
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      std::size_t offset = block.column * axes[0].strides[t];
      for (std::size_t i = 1, rest = row; rest > 0; rest /= axes[i++].size) {
        offset += rest % axes[i].size * axes[i].strides[t];
      }
      planes[t + 1] = {.data = tensors[t].at(offset),
                       .dtype = tensors[t].dtype(),
                       .is_boolean = tensors[t].type == Element::boolean,
                       .row_stride = axes[1].strides[t],
                       .column_stride = axes[0].strides[t]};
    }
    const std::size_t rows = std::min(block.rows - done, axes[1].size - (row % axes[1].size));
    formula.evaluate(planes, rows, block.columns);
    done += rows;
  }
}

void cut_into_blocks(const Host& host, std::size_t rows, std::size_t columns, const Sink& sink) {
  constexpr std::size_t kWorthTask = std::size_t{1} << 14;
  const std::size_t width = std::min(columns, kWorthTask);
  const std::size_t height = kWorthTask / width;
  const std::size_t across = divide_up(columns, width);
  kernels::for_each_task(host.threads, divide_up(rows, height) * across, [&](std::size_t task) {
    const std::size_t row = task / across * height;
    const std::size_t column = task % across * width;
    sink({.row = row,
          .column = column,
          .rows = std::min(height, rows - row),
          .columns = std::min(width, columns - column)});
  });
}

}  // namespace

void sweep(const Host& host, const Source& source, const kernels::Formula& formula,
           const std::vector<Tensor>& tensors) {
  const std::size_t count = count_of(source.shape);
  if (count == 0) return;
  const std::vector<Axis> axes = axes_of(source, tensors);
  const Sink sink = [&](const Block& block) { evaluate(formula, tensors, axes, block); };
  source.produce ? source.produce(sink)
                 : cut_into_blocks(host, count / axes[0].size, axes[0].size, sink);
}

void copy(const Host& host, const Tensor& from, const Tensor& to, const Order& order) {
  static const kernels::Formula formula = [] {
    kernels::Formula made;
    made.store(made.load(1), 2);
    made.finish();
    return made;
  }();
  sweep(host, {.shape = to.shape, .order = order}, formula, {from, to});
}

Tensor arranged(const Host& host, const Tensor& tensor, Element type, const Order& order) {
  if (tensor.type == type && is_dense(tensor, order)) return tensor;
  Tensor result = allocate(host, type, tensor.shape, order);
  copy(host, tensor, result, order);
  return result;
}

Tensor reshaped(const Host& host, const Tensor& tensor, const Shape& shape) {
  if (auto view = viewed(tensor, shape)) return std::move(*view);
  return reshaped(host, arranged(host, tensor, tensor.type, row_major(tensor.rank())), shape);
}

}  // namespace mezzo::provider
