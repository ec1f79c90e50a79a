#include <algorithm>
#include <cstring>

#include "provider/program/copy.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;

constexpr std::size_t kTaskBytes = std::size_t{1} << 15;

// Bytes of a line of the result that come from one place in a line of the tensor, or are zeros.
struct Run {
  std::size_t to = 0;
  std::optional<std::size_t> from;
  std::size_t size = 0;
};

std::vector<Run> runs_of(const std::vector<std::int64_t>& map, std::size_t stride,
                         std::size_t chunk) {
  std::vector<Run> runs;
  for (std::size_t i = 0; i < map.size(); ++i) {
    const auto from = map[i] == kZeros ? std::nullopt : std::optional(map[i] * stride);
    const auto end_of = [](const Run& run) {
      return run.from ? std::optional(*run.from + run.size) : std::nullopt;
    };
    if (!runs.empty() && end_of(runs.back()) == from && runs.back().size < kTaskBytes) {
      runs.back().size += chunk;
    } else {
      runs.push_back({.to = i * chunk, .from = from, .size = chunk});
    }
  }
  return runs;
}

struct OuterAxis {
  std::size_t size;
  std::size_t stride;  // In bytes.
  AxisMap map;
};

std::optional<std::size_t> start_of(const std::vector<OuterAxis>& axes, std::size_t line) {
  std::size_t start = 0;
  for (const OuterAxis& axis : axes) {
    const std::size_t own = line % axis.size;
    const std::int64_t index = axis.map ? (*axis.map)[own] : static_cast<std::int64_t>(own);
    if (index == kZeros) return std::nullopt;
    start += index * axis.stride;
    line /= axis.size;
  }
  return start;
}

}  // namespace

// A line goes along the innermost axis that has a map.
Tensor remapped(Planner& planner, Tensor tensor, const std::vector<AxisMap>& maps) {
  const Order order = order_of(tensor);
  const Element type = tensor.type;
  Shape shape = tensor.shape;
  const std::vector<std::int64_t>* last_map = nullptr;
  std::size_t last = 0;
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (const AxisMap& map = maps[order[i]]) {
      shape[order[i]] = map->size();
      last_map = &*map;
      last = i;
    }
  }
  if (last_map == nullptr) return tensor;
  const Order inner = part_of(order, last + 1, order.size());
  if (!is_dense(tensor, inner)) tensor = arranged(planner, std::move(tensor), type, order);
  const Address from = planner.address(tensor);
  Tensor result = planner.allocate(type, shape, order);
  if (count_of(shape) == 0) return result;
  const std::size_t along = order[last];
  const std::size_t chunk = result.strides[along] * size_of(type);
  const std::size_t line_size = chunk * shape[along];
  std::vector<Run> runs = runs_of(*last_map, tensor.strides[along] * size_of(type), chunk);
  std::vector<OuterAxis> axes;
  for (std::size_t i = last; i-- > 0;) {
    axes.push_back({.size = shape[order[i]],
                    .stride = tensor.strides[order[i]] * size_of(type),
                    .map = maps[order[i]]});
  }
  const Blocks blocks(result.buffer->size / line_size, runs.size(),
                      divide_up(kTaskBytes * runs.size(), line_size));
  planner.launch(blocks.tasks(), [=, to = planner.address(result), runs = std::move(runs),
                                  axes = std::move(axes)](std::size_t task) {
    const Block block = blocks.at(task);
    for (std::size_t line = block.row; line < block.row + block.rows; ++line) {
      const std::optional<std::size_t> start = start_of(axes, line);
      std::byte* target = to.get() + (line * line_size);
      for (const Run& run : std::span(runs).subspan(block.column, block.columns)) {
        start&& run.from ? std::memcpy(target + run.to, from.get() + *start + *run.from, run.size)
                         : std::memset(target + run.to, 0, run.size);
      }
    }
  });
  return result;
}

}  // namespace mezzo::provider
