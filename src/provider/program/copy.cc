#include "provider/program/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <format>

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
      const auto move_each = [&](auto bytes) {
        for (std::size_t i = 0; i < targets.size(); ++i)
          std::memmove(target.at(targets[i], block), source.at(sources[i], block), bytes);
      };
      const std::size_t bytes = block.columns * size;
      if (bytes == 2 || bytes == 4) {
        bytes == 2 ? move_each(std::integral_constant<std::size_t, 2>())
                   : move_each(std::integral_constant<std::size_t, 4>());
      } else {
        move_each(bytes);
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
    copy_crossing(planner, from, to);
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
              const Order& order, const Tensor& fill) {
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
  // Such as the three channels of a picture, which get their fourth on the way.
  const std::size_t last = order.back();
  const bool widens = !fill.buffer && shape[last] == 4 && margins.before[last] == 0 &&
                      crosses(uncast(tensor), result);
  Tensor inside = result;
  Tensors borders;
  for (const std::size_t axis : part_of(order, 0, order.size() - (widens ? 1 : 0))) {
    const std::size_t first = std::min<std::size_t>(std::max<std::int64_t>(margins.before[axis], 0),
                                                    shape[axis] - tensor.shape[axis]);
    const std::size_t end = first + tensor.shape[axis];
    if (first > 0) borders.push_back(sliced(inside, axis, 0, first));
    if (end < shape[axis]) borders.push_back(sliced(inside, axis, end, shape[axis] - end));
    inside = sliced(std::move(inside), axis, first, tensor.shape[axis]);
  }
  // Filling a few numbers in each short row would take longer than filling them all.
  if (inside.shape[last] != shape[last] && shape[last] < 64) borders = {result};
  for (const Tensor& border : fill.buffer ? borders : Tensors())
    copy(planner, expanded(fill, border.shape), border);
  if (!fill.buffer) clear(planner, borders);
  if (widens) {
    if (type == Element::bf16) tensor = uncast(std::move(tensor));
    copy_crossing(planner, tensor, inside);
  } else {
    copy(planner, std::move(tensor), inside);
  }
  return result;
}

Tensor concatenated(Planner& planner, Tensors parts, std::size_t axis) {
  // As in the CPU provider, a part with no elements may have any shape.
  const auto is_empty = [](const Tensor& part) { return count_of(part.shape) == 0; };
  if (!std::ranges::all_of(parts, is_empty))
    parts.erase(std::ranges::remove_if(parts, is_empty).begin(), parts.end());
  Shape shape = parts.front().shape;
  if (axis >= shape.size()) throw InputError("its inputs have different numbers of axes");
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
