#include "provider/program/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <format>

#include "kernels/gemm/packed.h"
#include "kernels/transpose.h"
#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;

constexpr std::size_t kTaskBytes = std::size_t{1} << 15;

// The innermost axis with more than one element in the order of its memory, if it is contiguous.
std::optional<std::size_t> unit_axis(const Tensor& tensor) {
  for (std::size_t axis = tensor.rank(); axis-- > 0;) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 1) return axis;
  }
  return std::nullopt;
}

// Of one of the grid's tensors, along its axes from `first` on.
Offsets offsets_of(const Grid& grid, std::size_t tensor, std::size_t first) {
  Shape sizes;
  Shape strides;
  for (std::size_t axis = grid.sizes.size(); axis-- > first;) {
    sizes.push_back(grid.sizes[axis]);
    strides.push_back(grid.stride(axis, tensor));
  }
  return {sizes, strides};
}

// A tensor as pieces of contiguous bytes, the same as another tensor of its shape is cut.
struct Pieces {
  Address address;
  Offsets offsets;
  std::size_t element_size;

  void for_each(const Block& block, const auto& visit) const {
    std::array<std::size_t, 64> starts;
    for (std::size_t done = 0; done < block.rows; done += starts.size()) {
      const std::size_t count = std::min(starts.size(), block.rows - done);
      offsets.list(block.row + done, count, starts.data());
      visit(done, std::span(starts).first(count));
    }
  }
  [[nodiscard]] std::byte* at(std::size_t start, const Block& block) const {
    return address.get() + ((start + block.column) * element_size);
  }
};

void move_bytes(Planner& planner, const Tensor& from, const Tensor& to) {
  const Order order = order_of(to);
  const std::array tensors = {permuted(from, order), permuted(to, order)};
  const Grid grid(tensors[0].shape, tensors, false);
  const std::size_t first = grid.stride(0, 0) == 1 && grid.stride(0, 1) == 1 ? 1 : 0;
  const std::size_t columns = first == 1 ? grid.sizes[0] : 1;
  const std::size_t size = size_of(to.type);
  const Blocks blocks(count_of(to.shape) / columns, columns, kTaskBytes / size);
  const Pieces source = {.address = planner.address(from),
                         .offsets = offsets_of(grid, 0, first),
                         .element_size = size};
  const Pieces target = {
      .address = planner.address(to), .offsets = offsets_of(grid, 1, first), .element_size = size};
  planner.launch(blocks.tasks(), [=](std::size_t task) {
    const Block block = blocks.at(task);
    target.for_each(block, [&](std::size_t done, std::span<const std::size_t> targets) {
      std::array<std::size_t, 64> sources;
      source.offsets.list(block.row + done, targets.size(), sources.data());
      // A user may bind one buffer to a cache's input and its output.
      for (std::size_t i = 0; i < targets.size(); ++i) {
        std::memmove(target.at(targets[i], block), source.at(sources[i], block),
                     block.columns * size);
      }
    });
  });
}

void clear(Planner& planner, const Tensors& tensors) {
  struct Part {
    Pieces pieces;
    Blocks blocks;
  };
  std::vector<Part> parts;
  std::size_t bytes = 0;
  for (const Tensor& given : tensors) {
    const Tensor tensor = permuted(given, order_of(given));
    const Grid grid(tensor.shape, {&tensor, 1}, false);
    const std::size_t first = grid.stride(0, 0) == 1 ? 1 : 0;
    const std::size_t columns = first == 1 ? grid.sizes[0] : 1;
    const std::size_t count = count_of(tensor.shape);
    if (count == 0) continue;
    parts.push_back({.pieces = {.address = planner.address(tensor),
                                .offsets = offsets_of(grid, 0, first),
                                .element_size = size_of(tensor.type)},
                     .blocks = Blocks(count / columns, columns)});
    bytes += count * size_of(tensor.type);
  }
  const std::size_t tasks = divide_up(bytes, 2 * kTaskBytes);
  planner.launch(tasks, [parts = std::move(parts), tasks](std::size_t task) {
    for (const auto& [pieces, blocks] : parts) {
      for (std::size_t i = blocks.tasks() * task / tasks; i < blocks.tasks() * (task + 1) / tasks;
           ++i) {
        const Block block = blocks.at(i);
        pieces.for_each(block, [&](std::size_t, std::span<const std::size_t> starts) {
          for (const std::size_t start : starts)
            std::memset(pieces.at(start, block), 0, block.columns * pieces.element_size);
        });
      }
    }
  });
}

// A source whose rows go along the contiguous axis of `from`, and its columns along that of `to`.
void transpose(Planner& planner, const Tensor& from, const Tensor& to) {
  const Order order = order_of(to);
  std::array tensors = {permuted(from, order), permuted(to, order)};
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
  const Shape& shape = tensors[0].shape;
  const std::size_t rank = shape.size();
  const std::size_t rows = shape[rank - 2];
  const std::size_t pitch = kernels::round_up(std::min<std::size_t>(shape.back(), 64), 4);
  const std::size_t height = kernels::round_up(4096 / pitch, 16);
  const std::size_t down = divide_up(rows, height);
  const std::size_t across = divide_up(shape.back(), pitch);
  const std::size_t blocks = count_of(part_of(shape, 0, rank - 2)) * down * across;
  const std::size_t run = divide_up(8192, std::min(rows, height) * pitch);
  const kernels::Matrices matrix = {
      .dtype = from.dtype(), .row_stride = 1, .column_stride = tensors[0].strides.back()};
  Source source = {
      .sizes = shape, .pitch = pitch, .tasks = divide_up(blocks, run), .reads = {from}};
  source.produce = [=, columns = shape.back(), address = planner.address(from),
                    outer = Offsets(part_of(shape, 0, rank - 2), tensors[0].strides)](
                       std::size_t task, const Sink& sink) {
    kernels::Scratch scratch;
    float* turned = scratch.floats(height * pitch);
    for (std::size_t i = task * run; i < std::min((task + 1) * run, blocks); ++i) {
      const std::size_t index = i / across / down;
      const std::size_t row = i / across % down * height;
      const std::size_t column = i % across * pitch;
      const Block block = {.row = (index * rows) + row,
                           .column = column,
                           .rows = std::min(height, rows - row),
                           .columns = std::min(pitch, columns - column),
                           .data = turned};
      kernels::Matrices part = matrix;
      part.data = address.get();
      kernels::transpose({.from = part.advanced(outer.at(index) + part.offset(0, row, column)),
                          .rows = block.rows,
                          .columns = block.columns,
                          .to = turned,
                          .pitch = pitch});
      sink(block);
    }
  };
  store(planner, from_source(std::move(source), shape, row_major(rank)), tensors[1]);
}

Tensor cropped(Tensor tensor, const Margins& margins) {
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    const auto size = static_cast<std::int64_t>(tensor.shape[axis]);
    const std::int64_t first = std::clamp<std::int64_t>(-margins.before[axis], 0, size);
    const std::int64_t end = std::clamp(size + margins.after[axis], first, size);
    tensor = sliced(std::move(tensor), axis, first, end - first);
  }
  return tensor;
}

}  // namespace

bool crosses(const Tensor& from, const Tensor& to) {
  const auto along = unit_axis(from);
  const auto across = unit_axis(to);
  return is_floating(from.type) && is_floating(to.type) && along && across &&
         from.strides[*across] > 1 && from.shape[*along] >= 4 && count_of(from.shape) >= 256 &&
         std::ranges::none_of(row_major(from.rank()), [&](std::size_t axis) {
           return from.shape[axis] > 1 && from.strides[axis] == 0;
         });
}

void copy(Planner& planner, Tensor from, const Tensor& to) {
  const std::size_t count = count_of(to.shape);
  if (count == 0) return;
  if (stores_in_its_sweep(from, to)) {
    store(planner, std::move(from), to);
    return;
  }
  if (to.type == Element::bf16) from = uncast(std::move(from));
  const auto along = unit_axis(to);
  if (planner.at_once && from.type == to.type && count == 1) {
    std::memcpy(planner.address(to).get(), planner.read(from), size_of(to.type));
  } else if (crosses(from, to)) {
    transpose(planner, from, to);
  } else if (from.type == to.type &&
             (!is_floating(to.type) || !along || from.strides[*along] == 1)) {
    move_bytes(planner, from, to);
  } else if (along || count == 1) {
    store(planner, std::move(from), to);
  } else {
    move_bytes(planner, arranged(planner, std::move(from), to.type, order_of(to)), to);
  }
}

Tensor arranged(Planner& planner, Tensor tensor, Element type, const Order& order) {
  if (is_dense(tensor, order) && tensor.type == type) return tensor;
  Tensor result = planner.allocate(type, tensor.shape, order);
  copy(planner, std::move(tensor), result);
  return result;
}

Tensor reshaped(Planner& planner, Tensor tensor, const Shape& shape) {
  if (auto view = viewed(tensor, shape)) return std::move(*view);
  const Element type = tensor.type;
  const Order order = row_major(tensor.rank());
  return reshaped(planner, arranged(planner, std::move(tensor), type, order), shape);
}

Tensor padded(Planner& planner, Tensor tensor, const Margins& margins, Element type,
              const Order& order) {
  Shape shape = tensor.shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t size =
        static_cast<std::int64_t>(shape[axis]) + margins.before[axis] + margins.after[axis];
    if (size < 0)
      throw InputError(std::format("the pads cut off more than axis {} of the shape {}", axis,
                                   text_of(tensor.shape)));
    shape[axis] = size;
  }
  tensor = cropped(std::move(tensor), margins);
  if (tensor.shape == shape) return arranged(planner, std::move(tensor), type, order);
  Tensor result = planner.allocate(type, shape, order);
  Tensor inside = result;
  Tensors borders;
  for (const std::size_t axis : order) {
    const std::size_t first = std::min<std::size_t>(std::max<std::int64_t>(margins.before[axis], 0),
                                                    shape[axis] - tensor.shape[axis]);
    const std::size_t end = first + tensor.shape[axis];
    if (first > 0) borders.push_back(sliced(inside, axis, 0, first));
    if (end < shape[axis]) borders.push_back(sliced(inside, axis, end, shape[axis] - end));
    inside = sliced(std::move(inside), axis, first, tensor.shape[axis]);
  }
  // Clearing a few numbers in each short row would take longer than clearing them all.
  const bool is_fine =
      inside.shape[order.back()] != shape[order.back()] && shape[order.back()] < 64;
  clear(planner, is_fine ? Tensors{result} : borders);
  copy(planner, std::move(tensor), inside);
  return result;
}

Tensor concatenated(Planner& planner, Tensors parts, std::size_t axis) {
  Shape shape = parts.front().shape;
  shape[axis] = 0;
  for (const Tensor& part : parts) {
    if (part.rank() != shape.size() ||
        sliced(part, axis, 0, 0).shape != sliced(parts.front(), axis, 0, 0).shape) {
      throw InputError(std::format("the shapes {} and {} cannot be joined along axis {}",
                                   text_of(parts.front().shape), text_of(part.shape), axis));
    }
    shape[axis] += part.shape[axis];
  }
  const Tensor& largest =
      *std::ranges::max_element(parts, {}, [&](const Tensor& part) { return part.shape[axis]; });
  if (largest.shape == shape) return largest;
  Tensor result = planner.allocate(largest.type, shape, order_of(largest));
  std::size_t first = 0;
  for (Tensor& part : parts) {
    const std::size_t count = part.shape[axis];
    copy(planner, std::move(part), sliced(result, axis, first, count));
    first += count;
  }
  return result;
}

}  // namespace mezzo::provider
