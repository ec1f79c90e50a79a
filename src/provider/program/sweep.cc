#include "provider/program/sweep.h"

#include <algorithm>
#include <array>

namespace mezzo::provider {
namespace {

using kernels::divide_up;
using kernels::Plane;

Few<Plane, 8> planes_of(std::span<const Tensor> tensors, const Grid& grid, std::size_t block_pitch,
                        const Plane& window) {
  Few<Plane, 8> planes = {{.row_stride = block_pitch, .column_stride = 1}, window};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    planes.push_back({.storage = storage_of(tensors[i].type),
                      .row_stride = grid.stride(1, i),
                      .column_stride = grid.sizes[0] == 1 ? 1 : grid.stride(0, i)});
  }
  return planes;
}

kernels::Formula formula_of(std::span<const kernels::Term> terms, const Few<Plane, 8>& planes) {
  return {terms, {planes.data(), planes.size()}};
}

}  // namespace

kernels::Storage storage_of(Element type) {
  if (type == Element::boolean) return kernels::Storage::boolean;
  return type == Element::bf16 ? kernels::Storage::bf16 : kernels::Storage::fp32;
}

Grid::Grid(const Shape& shape, std::span<const Tensor> tensors, bool keeps_columns)
    : count(tensors.size()) {
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1 && !(keeps_columns && sizes.empty())) continue;
    bool continues = sizes.size() > (keeps_columns ? 1 : 0);
    for (std::size_t i = 0; continues && i < count; ++i) {
      continues = tensors[i].strides[axis] == stride(sizes.size() - 1, i) * sizes.back();
    }
    if (continues) {
      sizes.back() *= shape[axis];
      continue;
    }
    sizes.push_back(shape[axis]);
    for (const Tensor& tensor : tensors) strides.push_back(tensor.strides[axis]);
  }
  sizes.resize(std::max<std::size_t>(sizes.size(), 2), 1);
  strides.resize(sizes.size() * count, 0);
}

Sweep::Sweep(Planner& planner, std::span<const kernels::Term> terms,
             std::span<const Tensor> tensors, Grid grid, std::size_t block_pitch,
             const Plane& window)
    : grid_(std::move(grid)),
      block_pitch_(block_pitch),
      window_pitch_(window.row_stride),
      window_element_size_(window.storage == kernels::Storage::bf16 ? 2 : 4),
      formula_(formula_of(terms, planes_of(tensors, grid_, block_pitch, window))) {
  for (const Tensor& tensor : tensors) {
    arrays_.push_back({.address = planner.address(tensor), .element_size = size_of(tensor.type)});
  }
}

void Sweep::operator()(const Block& block, const Window& window) const {
  std::array<void*, kernels::kMostPlanes> data;
  std::array<std::size_t, kernels::kMostPlanes> offsets;
  for (std::size_t done = 0; done < block.rows;) {
    const std::size_t row = block.row + done;
    for (std::size_t i = 0; i < grid_.count; ++i) offsets[i] = block.column * grid_.stride(0, i);
    std::size_t rows = block.rows - done;
    for (std::size_t axis = 1, rest = row; axis == 1 || rest > 0; ++axis) {
      const std::size_t size = grid_.sizes[axis];
      const std::size_t index = rest < size ? rest : rest % size;
      rest = rest < size ? 0 : rest / size;
      for (std::size_t i = 0; i < grid_.count; ++i) offsets[i] += index * grid_.stride(axis, i);
      if (axis == 1) rows = std::min(rows, size - index);
    }
    data[kBlockPlane] = block.data + (done * block_pitch_);
    if (window.data != nullptr) {
      data[kWindowPlane] =
          static_cast<std::byte*>(window.data) +
          ((((row - window.row) * window_pitch_) + block.column) * window_element_size_);
    }
    for (std::size_t i = 0; i < grid_.count; ++i) {
      data[kFirstTensorPlane + i] =
          arrays_[i].address.get() + (offsets[i] * arrays_[i].element_size);
    }
    formula_.evaluate(data, rows, block.columns);
    done += rows;
  }
}

Blocks::Blocks(std::size_t rows, std::size_t columns, std::size_t elements)
    : rows(rows),
      columns(columns),
      width(std::clamp<std::size_t>(columns, 1, elements)),
      height(elements / width),
      across(divide_up(columns, width)) {
  // A formula's strips go down eight rows.
  if (height > 8) height -= height % 8;
}

Block Blocks::at(std::size_t task) const {
  const std::size_t row = task / across * height;
  const std::size_t column = task % across * width;
  return {.row = row,
          .column = column,
          .rows = std::min(height, rows - row),
          .columns = std::min(width, columns - column)};
}

}  // namespace mezzo::provider
