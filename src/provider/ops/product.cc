#include "provider/ops/product.h"

#include <algorithm>
#include <array>
#include <utility>

#include "provider/ops/onednn.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;
using kernels::kPanelColumns;

// A tile's rows and its sums share the L2 cache.
constexpr std::size_t kTileRows = 144;
constexpr std::size_t kTilePanels = 6;
constexpr std::size_t kTileBytes = 384 << 10;
// Cutting further would cost more than an idle thread does.
constexpr std::size_t kFewestRows = 32;
constexpr std::size_t kLeastWork = std::size_t{1} << 15;

// Even tiles, and enough of them to keep every thread busy to the end.
std::pair<std::size_t, std::size_t> tile_counts(const Product& product, std::size_t threads) {
  const std::size_t panels = divide_up(product.columns, kPanelColumns);
  const std::size_t work = product.batch * product.rows * product.columns * product.depth;
  // A tile of short rows gets more of them, to repay the call.
  const std::size_t row_bytes =
      (2 * product.depth) + (4 * kPanelColumns * std::min(panels, kTilePanels));
  const std::size_t height = std::clamp<std::size_t>(kTileBytes / kTileRows / row_bytes, 1, 4);
  std::size_t down = divide_up(product.rows, kTileRows * height);
  std::size_t across = divide_up(panels, kTilePanels);
  while (threads > 1) {
    const std::size_t tasks = product.batch * down * across;
    const bool balanced = tasks >= 8 * threads || (tasks % threads == 0 && panels % across == 0);
    const bool may_cut_rows = product.rows / (down + 1) >= kFewestRows;
    const bool may_cut_panels = across < panels;
    if (balanced || work / tasks < 2 * kLeastWork || !(may_cut_rows || may_cut_panels)) break;
    const bool wide = panels * kPanelColumns / across > product.rows / down;
    ++(may_cut_panels && (wide || !may_cut_rows) ? across : down);
  }
  return {down, across};
}

// Part `index` of `parts` even ones, which start at multiples of `step`.
Range part_of(std::size_t matrix, std::size_t size, std::size_t step, std::size_t index,
              std::size_t parts) {
  const std::size_t steps = divide_up(size, step);
  const std::size_t first = index * steps / parts * step;
  const std::size_t end = std::min(size, (index + 1) * steps / parts * step);
  return {.matrix = matrix, .first = first, .count = end - first};
}

}  // namespace

Packed::Packed(const Host& host, const Tensor& matrices)
    : depth_(kernels::padded_depth(matrices.shape[1])),
      size_(kernels::packed_size(matrices.shape[1], matrices.shape[2])),
      memory_(host.allocate((count_of({matrices.shape[0], size_}) + 1) * sizeof(std::uint16_t))) {
  const std::size_t columns = matrices.shape[2];
  const std::size_t count = divide_up(columns, kPanelColumns);
  const kernels::Matrices from = matrix_of(matrices);
  kernels::for_each_task(host.threads, matrices.shape[0] * count, [&](std::size_t task) {
    const std::size_t matrix = task / count;
    const std::size_t column = task % count * kPanelColumns;
    kernels::pack(from.advanced((matrix * matrices.strides[0]) + from.offset(0, 0, column)),
                  matrices.shape[1], std::min(kPanelColumns, columns - column),
                  const_cast<std::uint16_t*>(panels(matrix, column)));
  });
}

const std::uint16_t* Packed::panels(std::size_t matrix, std::size_t column) const {
  return static_cast<const std::uint16_t*>(memory_.get()) + (matrix * size_) + (column * depth_);
}

void multiply(const Host& host, const Product& product, const Sink& sink) {
  OneDnn* library = product.rows > kMostGemvRows ? native_multiply().library : nullptr;
  const auto [down, across] = tile_counts(product, host.threads.count);
  // AMX takes 16 rows at a time, and the other kernels 6 or 12. Among few tiles, evenness counts
  // more.
  const std::size_t step = down > 4 && product.rows / down >= 96 ? 48 : 1;
  kernels::for_each_task(host.threads, product.batch * down * across, [&](std::size_t task) {
    const std::size_t matrix = task / (down * across);
    const Range rows = part_of(matrix, product.rows, step, task % down, down);
    const Range columns =
        part_of(matrix, product.columns, kPanelColumns, task / down % across, across);
    std::array<kernels::Scratch, 3> scratch;
    const std::size_t pitch = kernels::padded_columns(columns.count);
    const LeftRows left = product.left(rows, scratch[0]);
    const kernels::Tile tile = {.left = left.data,
                                .left_pitch = left.pitch,
                                .right = product.right(columns, scratch[1]),
                                .rows = rows.count,
                                .columns = columns.count,
                                .depth = product.depth,
                                .sums = scratch[2].floats(rows.count * pitch)};
    if (library == nullptr || !library->multiply(tile)) kernels::multiply_widening(tile);
    sink({.row = rows.first + (product.side_by_side ? 0 : matrix * product.rows),
          .column = columns.first + (product.side_by_side ? matrix * product.columns : 0),
          .rows = rows.count,
          .columns = columns.count,
          .data = tile.sums,
          .pitch = pitch});
  });
}

std::uint16_t* halves(kernels::Scratch& scratch, std::size_t count) {
  return reinterpret_cast<std::uint16_t*>(scratch.floats(divide_up(count, 2)));
}

}  // namespace mezzo::provider
