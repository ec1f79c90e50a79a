#include "kernels/conv/direct.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "kernels/conv/bands.h"
#include "kernels/gemm/blocks.h"
#include "kernels/gemm/tile.h"

namespace mezzo::kernels {
namespace {

using std::ptrdiff_t;
using std::size_t;
using std::uint16_t;

constexpr size_t kSlice = 576;  // Of the channels times the taps.
constexpr size_t kBlockRows = 256;
constexpr size_t kOneRun = 0;

uint16_t* halves(Scratch& scratch, size_t count) {
  return reinterpret_cast<uint16_t*>(scratch.floats(divide_up(count, 2)));
}

Walk walk_forward(const Slide& slide, size_t outputs) {
  Walk walk = {.outputs = outputs, .step = slide.stride, .offsets = {}};
  for (size_t tap = 0; tap < slide.taps; ++tap) walk.offsets.push_back(slide.offset(tap));
  return walk;
}

// To the inputs whose index leaves `phase` by the stride. Only some `taps` reach those.
Walk walk_back(const Slide& slide, size_t inputs, size_t phase, std::vector<size_t>& taps) {
  const auto stride = static_cast<ptrdiff_t>(slide.stride);
  Walk walk = {.outputs = divide_up(inputs - phase, slide.stride),
               .offsets = {},
               .first = phase,
               .gap = slide.stride};
  taps.clear();
  for (size_t tap = 0; tap < slide.taps; ++tap) {
    const ptrdiff_t distance = static_cast<ptrdiff_t>(phase) - slide.offset(tap);
    if (distance % stride != 0) continue;
    walk.offsets.push_back(distance / stride);
    taps.push_back(tap);
  }
  return walk;
}

// One row for each channel that is written, which has the taps of each channel that is read. A row
// of an odd length is followed by a zero.
struct Weights {
  const uint16_t* data;
  size_t pitch;
};

// For a transposed convolution, whose rows are the filters' second axis.
struct Reordering {
  size_t rows;
  size_t channels;
  std::vector<size_t> taps;  // Ascending.
};

constexpr size_t kPiece = 16;  // A copy of this fixed size needs no call.

// The taps of one channel, for each of some rows.
void reorder_channel(const Filters& filters, const Reordering& order, size_t first, size_t rows,
                     uint16_t* to, size_t pitch) {
  const auto* from = static_cast<const uint16_t*>(filters.weights.data) + first;
  const size_t stride = filters.taps();
  for (size_t i = 0; i < rows * filters.taps(); i += 32) {
    __builtin_prefetch(from + (8 * order.rows * stride) + i);
  }
  if (order.taps.size() == filters.taps() && filters.taps() <= kPiece &&
      first + (rows * stride) + kPiece <= filters.weights.size) {
    for (size_t i = 0; i < rows; ++i) {
      std::memcpy(to + (i * pitch), from + (i * stride), kPiece * sizeof(uint16_t));
    }
    return;
  }
  for (const size_t tap : order.taps) {
    for (size_t i = 0; i < rows; ++i) to[i * pitch] = from[(i * stride) + tap];
    ++to;
  }
}

Weights reordered(const Filters& filters, const Reordering& order, Scratch& memory,
                  const Threads& threads) {
  constexpr size_t kRows = 32;  // They share cache lines in the filters.
  const size_t depth = order.channels * order.taps.size();
  const size_t pitch = round_up(depth + kPiece, 32) | 32;
  uint16_t* all = halves(memory, order.rows * pitch);
  for_each_row(threads, divide_up(order.rows, kRows), kRows * pitch, [&](size_t group) {
    const size_t row = group * kRows;
    const size_t rows = std::min(kRows, order.rows - row);
    for (size_t channel = 0; channel < order.channels; ++channel) {
      reorder_channel(filters, order, ((channel * order.rows) + row) * filters.taps(), rows,
                      all + (row * pitch) + (channel * order.taps.size()), pitch);
    }
    for (size_t i = row; i < row + rows; ++i) all[(i * pitch) + depth] = 0;
  });
  return {.data = all, .pitch = pitch};
}

// The weights are the left operand, where they lie, and the pixels are the columns.
void multiply_band(const Bands& bands, const Area& block, const Weights& weights,
                   const Images& input, const float* bias, const WrittenImages& output) {
  const Band band = bands[block.matrix];
  const size_t taps = bands.taps();
  const size_t slices = divide_up(input.channels * taps, kSlice);
  const size_t slice = slices == 0 ? 0 : round_up(divide_up(input.channels, slices), 2);
  const size_t pitch = pitch_of_sums(band.pixels) | 32;
  std::array<Scratch, 3> scratch;
  float* sums = scratch[0].floats(block.rows * pitch);
  uint16_t* runs = halves(scratch[1], bands.room(slice));
  uint16_t* panel = halves(scratch[2], packed_size(slice * taps, kPanelColumns));
  std::vector<size_t> starts(slice * taps);
  std::array<size_t, kBlockRows> rows;
  for (size_t i = 0; i < block.rows; ++i) rows[i] = (block.row + i) * weights.pitch;
  if (taps == 0) std::fill_n(sums, block.rows * pitch, 0.0F);
  for (size_t channel = 0; taps > 0 && channel < input.channels; channel += slice) {
    const size_t channels = std::min(slice, input.channels - channel);
    bands.unfold(input, band, channel, channels, runs, starts.data());
    for (size_t first = 0; first < band.pixels; first += kPanelColumns) {
      const size_t columns = std::min(kPanelColumns, band.pixels - first);
      const size_t end = channel + channels == input.channels ? first + columns : 0;
      for (size_t i = first * block.rows / band.pixels; i < end * block.rows / band.pixels; ++i) {
        bands.fetch(band, block.row + i, output);
      }
      pack_lines(runs + first, std::span(starts).first(channels * taps), columns, panel);
      multiply(Tile{.left = weights.data + (channel * taps),
                    .rows = std::span(rows).first(block.rows),
                    .runs = {&kOneRun, 1},
                    .run_length = round_up(channels * taps, 2),
                    .right = panel,
                    .columns = columns,
                    .sums = sums + first,
                    .pitch = pitch,
                    .accumulates = channel > 0});
    }
  }
  for (size_t i = 0; i < block.rows; ++i) {
    const size_t channel = block.row + i;
    bands.write(sums + (i * pitch), bias == nullptr ? 0 : bias[channel], band, channel, output);
  }
}

void multiply_bands(const Bands& bands, const Weights& weights, const Images& input,
                    const float* bias, const WrittenImages& output, const Threads& threads) {
  for_each_block(
      {.batch = bands.count(), .rows = output.channels, .columns = 1}, threads,
      {.rows = kBlockRows, .columns = 32, .tile_rows = 2, .tile_columns = 32},
      [&](const Area& block) { multiply_band(bands, block, weights, input, bias, output); });
}

// The input's runs are the left operand, where they lie, and the pixels are the depth. The sums
// have a row for each channel of the input and tap.
struct FilterGradient {
  Bands bands;
  Bands same_pixels;  // Of the output's gradient.
  Images input;
  Images gradient;
  size_t pitch = pitch_of_sums(gradient.channels) | 32;

  void add_bands(size_t begin, size_t end, size_t channel, size_t channels, float* sums) const {
    std::array<Scratch, 3> scratch;
    uint16_t* runs = halves(scratch[0], bands.room(channels));
    uint16_t* slopes = halves(scratch[1], same_pixels.room(kPanelColumns));
    uint16_t* panel = halves(scratch[2], packed_size(bands.most_pixels(), kPanelColumns));
    std::vector<size_t> starts(channels * bands.taps());
    std::array<size_t, kPanelColumns> unused;
    for (size_t index = begin; index < end; ++index) {
      const Band band = bands[index];
      bands.unfold(input, band, channel, channels, runs, starts.data());
      for (size_t first = 0; first < gradient.channels; first += kPanelColumns) {
        const size_t columns = std::min(kPanelColumns, gradient.channels - first);
        same_pixels.unfold(gradient, band, first, columns, slopes, unused.data());
        pack({.data = slopes, .dtype = Dtype::bf16, .row_stride = 1, .column_stride = band.pixels},
             band.pixels, columns, panel);
        multiply(Tile{.left = runs,
                      .rows = starts,
                      .runs = {&kOneRun, 1},
                      .run_length = round_up(band.pixels, 2),
                      .right = panel,
                      .columns = columns,
                      .sums = sums + first,
                      .pitch = pitch,
                      .accumulates = index > begin});
      }
    }
  }

  // Each group of bands has sums of its own. Their number does not depend on the threads.
  [[nodiscard]] size_t count_groups() const {
    constexpr size_t kFewestPixels = 2048;
    constexpr size_t kMostSums = size_t{1} << 19;
    const size_t most = std::min(kMostSums / (input.channels * bands.taps() * pitch),
                                 gradient.count * gradient.pixels() / kFewestPixels);
    return std::bit_floor(std::clamp<size_t>(most, 1, std::min<size_t>(bands.count(), 32)));
  }

  // The channels of the input that one task takes.
  [[nodiscard]] size_t slice(size_t groups, const Threads& threads) const {
    constexpr size_t kMostSums = size_t{1} << 17;
    const size_t depth = input.channels * bands.taps();
    const size_t fewest = divide_up(depth, std::clamp<size_t>(kMostSums / pitch, 144, kSlice));
    const size_t slices = round_up(fewest, divide_up(threads.count, groups));
    return divide_up(input.channels, std::max(fewest, std::min(slices, depth / 64)));
  }
};

}  // namespace

void convolve(const Filters& filters, const Images& input, const float* bias,
              const WrittenImages& output, const Threads& threads) {
  const size_t depth = input.channels * filters.taps();
  Weights weights = {.data = static_cast<const uint16_t*>(filters.weights.data), .pitch = depth};
  Scratch memory;
  if (depth % 2 == 1) {
    uint16_t* padded = halves(memory, output.channels * (depth + 1));
    for (size_t i = 0; i < output.channels; ++i) {
      *std::copy_n(weights.data + (i * depth), depth, padded + (i * (depth + 1))) = 0;
    }
    weights = {.data = padded, .pitch = depth + 1};
  }
  multiply_bands({walk_forward(filters.down, output.height),
                  walk_forward(filters.across, output.width), input.count},
                 weights, input, bias, output, threads);
}

void convolve_transposed(const Filters& filters, const Images& output, const float* bias,
                         const WrittenImages& input, const Threads& threads) {
  std::vector<size_t> taps_down;
  std::vector<size_t> taps_across;
  for (size_t y = 0; y < std::min(filters.down.stride, input.height); ++y) {
    for (size_t x = 0; x < std::min(filters.across.stride, input.width); ++x) {
      const Bands bands(walk_back(filters.down, input.height, y, taps_down),
                        walk_back(filters.across, input.width, x, taps_across), input.count);
      Reordering order = {.rows = input.channels, .channels = output.channels};
      for (const size_t down : taps_down) {
        for (const size_t across : taps_across)
          order.taps.push_back((down * filters.across.taps) + across);
      }
      Scratch memory;
      multiply_bands(bands, reordered(filters, order, memory, threads), output, bias, input,
                     threads);
    }
  }
}

void filter_gradient(const Filters& filters, const Images& input, const Images& gradient,
                     void* result, const Threads& threads) {
  const FilterGradient job = {
      .bands = {walk_forward(filters.down, gradient.height),
                walk_forward(filters.across, gradient.width), input.count},
      .same_pixels = {{.outputs = gradient.height}, {.outputs = gradient.width}, input.count},
      .input = input,
      .gradient = gradient};
  const size_t groups = job.count_groups();
  const size_t slice = job.slice(groups, threads);
  const size_t taps = filters.taps();
  const size_t depth = input.channels * taps;
  const auto write = [&](const float* sums, size_t row, size_t rows) {
    round_transposed(sums, job.pitch, rows, gradient.channels, static_cast<uint16_t*>(result) + row,
                     depth);
  };
  Scratch memory;
  float* parts = groups > 1 ? memory.floats(groups * depth * job.pitch) : nullptr;
  for_each_task(threads, groups * divide_up(input.channels, slice), [&](size_t task) {
    const size_t group = task % groups;
    const size_t channel = task / groups * slice;
    const size_t channels = std::min(slice, input.channels - channel);
    Scratch own;
    float* sums = groups > 1 ? parts + (((group * depth) + (channel * taps)) * job.pitch)
                             : own.floats(channels * taps * job.pitch);
    const size_t bands = job.bands.count();
    job.add_bands(group * bands / groups, (group + 1) * bands / groups, channel, channels, sums);
    if (groups == 1) write(sums, channel * taps, channels * taps);
  });
  constexpr size_t kRows = 32;
  for_each_row(threads, groups > 1 ? divide_up(depth, kRows) : 0, kRows * job.pitch, [&](size_t i) {
    const size_t rows = std::min(kRows, depth - (i * kRows));
    float* sums = parts + (i * kRows * job.pitch);
    for (size_t group = 1; group < groups; ++group) {
      const float* more = sums + (group * depth * job.pitch);
      for (size_t j = 0; j < rows * job.pitch; ++j) sums[j] += more[j];
    }
    write(sums, i * kRows, rows);
  });
}

}  // namespace mezzo::kernels
