#include "provider/ops/product.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/gemm/tile.h"
#include "provider/program/copy.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;
using kernels::kPanelColumns;
using kernels::round_up;

constexpr std::size_t kMostTileRows = 256;

// A task has `height` rows and `span` columns, and does them in tiles.
struct Tiling {
  std::size_t height;
  std::size_t span;
  std::size_t tile_height;
  std::size_t tile_width;
};

// Parts of `step`. The last also takes a rest that is too short to be worth a pass over the panels.
struct Bands {
  static constexpr std::size_t kShortRest = 8;

  std::size_t size;
  std::size_t step;

  [[nodiscard]] std::size_t count() const {
    return size <= kShortRest ? 1 : divide_up(size - kShortRest, step);
  }
  [[nodiscard]] std::size_t length(std::size_t band) const {
    return band + 1 == count() ? size - (band * step) : step;
  }
};

// In about equal parts of at most `most`.
std::size_t evened(std::size_t size, std::size_t most, std::size_t unit) {
  return round_up(divide_up(size, divide_up(size, std::max(most, unit))), unit);
}

// Threads share out the rows if the right operand stays in each one's cache. Otherwise a task keeps
// its rows there, and reads its panels once.
Tiling tiling_of(std::size_t rows, std::size_t columns, std::size_t depth, std::size_t row_size) {
  constexpr std::size_t kTaskWork = std::size_t{1} << 18;  // Multiplications.
  constexpr std::size_t kCached = std::size_t{1} << 17;    // Numbers.
  constexpr std::size_t kTileSums = 3072;
  const std::size_t unit = kernels::tile_rows();
  const std::size_t cost = depth + 32;
  Tiling tiling = {};
  if (depth * columns <= kCached && rows >= 16 * unit) {
    tiling.height = round_up(divide_up(kTaskWork, cost * columns), unit);
    tiling.span = round_up(columns, kPanelColumns);
  } else {
    tiling.height = evened(rows, 2 * kCached / std::max<std::size_t>(row_size, 1), unit);
    tiling.span =
        round_up(divide_up(kTaskWork, cost * std::clamp<std::size_t>(rows, 8, tiling.height)),
                 kPanelColumns);
    const auto tasks = [&] {
      return Bands(rows, tiling.height).count() * divide_up(columns, tiling.span);
    };
    while (tasks() < (rows < 4 * unit ? 8 : 16) && tiling.height >= 2 * unit &&
           tiling.height * std::min(tiling.span, columns) * cost >= 2 * kTaskWork) {
      tiling.height = round_up(tiling.height / 2, unit);
    }
  }
  const bool is_wide = depth <= 128 || rows < unit;
  tiling.tile_width = std::min({is_wide ? 2 * kPanelColumns : kPanelColumns, tiling.span, columns});
  tiling.tile_height =
      std::min(tiling.height,
               std::max(unit, kTileSums / kernels::pitch_of_sums(tiling.tile_width) / unit * unit));
  return tiling;
}

class Multiplier {
 public:
  Multiplier(Planner& planner, Product& product)
      : runs_(std::move(product.runs)),
        run_length_(product.run_length),
        columns_(product.sizes.back() / product.groups),
        groups_(product.groups),
        group_stride_(product.group_stride),
        period_(product.period),
        stretch_(product.stream ? std::gcd(period_, product.stream->period) : period_),
        right_(planner.address(product.right)),
        matrices_(part_of(product.right.shape, 0, product.right.rank() - 1), product.right.strides),
        is_weight_(product.is_weight),
        tiling_(tiling_of(stretch_, columns_, depth(), product.row_size)) {
    if (product.stream) {
      fill_ = std::move(product.stream->fill);
      rows_ = Offsets({kMostTileRows}, {run_length_});
    } else {
      left_ = planner.address(product.rows);
      rows_ = Offsets(product.rows.shape, product.rows.strides);
    }
    // Rows that are computed on the way are used for all the columns at once.
    if (gives_rows() || fill_) {
      const std::size_t height =
          evened(stretch_, (depth() + columns_ <= 512 ? 2 : 1) * kernels::tile_rows(),
                 kernels::tile_rows());
      tiling_ = {.height = height,
                 .span = columns_,
                 .tile_height = height,
                 .tile_width = std::min(columns_, 2 * kPanelColumns)};
    }
  }

  // As the scores of attention are needed.
  [[nodiscard]] bool gives_rows() const {
    return !is_weight_ && groups_ == 1 && depth() <= 512 && columns_ <= (1 << 15);
  }
  [[nodiscard]] std::size_t stretch() const { return stretch_; }
  [[nodiscard]] std::size_t pitch() const { return kernels::pitch_of_sums(tiling_.tile_width); }
  [[nodiscard]] std::size_t tasks(std::size_t rows) const {
    return rows / stretch_ * down() * groups_ * across();
  }

  void run(std::size_t task, const Sink& sink) const {
    const std::size_t column = task % across() * tiling_.span;
    const std::size_t group = task / across() % groups_;
    const std::size_t band = task / across() / groups_;
    multiply({.row = (band / down() * stretch_) + (band % down() * tiling_.height),
              .column = column,
              .rows = Bands(stretch_, tiling_.height).length(band % down()),
              .columns = std::min(tiling_.span, columns_ - column)},
             group, sink);
  }

  void run_rows(std::size_t first, std::size_t count, const Sink& sink) const {
    multiply({.row = first, .rows = count, .columns = columns_}, 0, sink);
  }

 private:
  [[nodiscard]] std::size_t depth() const { return runs_.size() * run_length_; }
  [[nodiscard]] std::size_t down() const { return Bands(stretch_, tiling_.height).count(); }
  [[nodiscard]] std::size_t across() const { return divide_up(columns_, tiling_.span); }

  void multiply(const Block& part, std::size_t group, const Sink& sink) const {
    kernels::Scratch scratch;
    const std::size_t sums = std::min(tiling_.tile_height + Bands::kShortRest, part.rows) * pitch();
    kernels::Tile tile = {.runs = runs_, .run_length = run_length_, .pitch = pitch()};
    tile.sums = scratch.floats(sums + (fill_ ? part.rows * run_length_ / 2 : 0));
    tile.left = fill_ ? streamed(part, tile.sums + sums)
                      : left_.get<std::uint16_t>() + (group * group_stride_);
    const auto* right = right_.get<std::uint16_t>() + matrices_.at((part.row / period_) + group);
    const bool keeps_panel = depth() * part.columns > kPanelColumns * 256;
    const Bands bands(part.rows, tiling_.tile_height);
    const std::size_t down = bands.count();
    const std::size_t across = divide_up(part.columns, tiling_.tile_width);
    std::array<std::size_t, kMostTileRows> rows;
    for (std::size_t i = 0; i < down * across; ++i) {
      const std::size_t band = keeps_panel ? i % down : i / across;
      const std::size_t row = band * tiling_.tile_height;
      const std::size_t column =
          part.column + ((keeps_panel ? i / down : i % across) * tiling_.tile_width);
      tile.rows = std::span(rows).first(bands.length(band));
      rows_.list(fill_ ? row : part.row + row, tile.rows.size(), rows.data());
      tile.right = right + kernels::panel_offset(depth(), column);
      tile.columns = std::min(tiling_.tile_width, part.column + part.columns - column);
      tile.fetches_ahead = is_weight_ && row == 0 && (tiling_.span < columns_ || part.row == 0);
      kernels::multiply(tile);
      sink({.row = part.row + row,
            .column = (group * columns_) + column,
            .rows = tile.rows.size(),
            .columns = tile.columns,
            .data = tile.sums});
    }
  }

  // An odd depth ends in a zero.
  const std::uint16_t* streamed(const Block& part, void* memory) const {
    auto* rows = static_cast<std::uint16_t*>(memory);
    for (std::size_t i = 1; i <= part.rows; ++i) rows[(i * run_length_) - 1] = 0;
    fill_(part.row, part.rows, rows);
    return rows;
  }

  std::vector<std::size_t> runs_;
  std::size_t run_length_;
  std::size_t columns_;
  std::size_t groups_;
  std::size_t group_stride_;
  std::size_t period_;
  std::size_t stretch_;  // No task has rows of two.
  Address right_;
  Offsets matrices_;
  bool is_weight_;
  Tiling tiling_;
  Address left_;
  Offsets rows_;
  decltype(RowStream::fill) fill_;
};

}  // namespace

Tensor packed(Planner& planner, const Tensor& matrices) {
  const std::size_t rank = matrices.rank();
  const std::size_t depth = matrices.shape[rank - 2];
  const std::size_t columns = matrices.shape[rank - 1];
  const std::size_t size = kernels::packed_size(depth, columns);
  const Shape batch = part_of(matrices.shape, 0, rank - 2);
  Shape shape = batch;
  for (std::size_t axis = 0; axis < batch.size(); ++axis)
    shape[axis] = matrices.strides[axis] == 0 ? std::min<std::size_t>(batch[axis], 1) : batch[axis];
  const Offsets starts(shape, matrices.strides);
  const std::size_t panels = divide_up(columns, kPanelColumns);
  const Blocks blocks(
      count_of(shape) * panels, 1,
      divide_up(std::size_t{1} << 14, (depth + 1) * kernels::panel_width(columns + 1)));
  shape.push_back(size);
  const Address from = planner.address(matrices);
  Tensor result = planner.allocate_packed(shape);
  const kernels::Matrices layout = {.dtype = matrices.dtype(),
                                    .row_stride = matrices.strides[rank - 2],
                                    .column_stride = columns == 1 ? 1 : matrices.strides[rank - 1]};
  planner.launch(blocks.tasks(), [=, to = planner.address(result)](std::size_t task) {
    const Block block = blocks.at(task);
    kernels::Matrices source = layout;
    source.data = from.get();
    for (std::size_t i = block.row; i < block.row + block.rows; ++i) {
      const std::size_t column = i % panels * kPanelColumns;
      kernels::pack(
          source.advanced(starts.at(i / panels) + source.offset(0, 0, column)), depth,
          std::min(kPanelColumns, columns - column),
          to.get<std::uint16_t>() + (i / panels * size) + kernels::panel_offset(depth, column));
    }
  });
  shape = batch;
  shape.push_back(size);
  return expanded(std::move(result), shape);
}

Source source_of(Planner& planner, Product product) {
  Source source = {.sizes = product.sizes};
  const std::size_t count = count_of(product.sizes);
  if (count == 0) return source;
  const auto multiplier = std::make_shared<const Multiplier>(planner, product);
  source.pitch = multiplier->pitch();
  source.tasks = multiplier->tasks(count / product.sizes.back());
  source.produce = [multiplier](std::size_t task, const Sink& sink) {
    multiplier->run(task, sink);
  };
  if (multiplier->gives_rows()) {
    source.period = multiplier->stretch();
    source.produce_rows = [multiplier](std::size_t first, std::size_t rows, const Sink& sink) {
      multiplier->run_rows(first, rows, sink);
    };
  }
  if (product.stream) source.reads = std::move(product.stream->reads);
  source.reads.push_back(std::move(product.rows));
  source.reads.push_back(std::move(product.right));
  return source;
}

}  // namespace mezzo::provider
