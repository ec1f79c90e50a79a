#include "kernels/conv/winograd.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/winograd.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/conv/panels-inl.h"

// The tiles of all images are taken a cache-sized chunk at a time.
//   1. The chunk's input is transformed: 16 points for each tile and channel.
//   2. A task transforms the filters of one panel of output channels, multiplies at each point, and
//      transforms the products into its part of the output.
// For the filters' gradient the task transforms the output's gradient instead, and sums over tiles.

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kPoints = 16;
constexpr size_t kTaps = 9;
constexpr size_t kTileRows = 6;

template <size_t kSize>
using Line = std::array<Floats, kSize>;

// The three transforms along one axis, and the transposes of two of them.
HWY_INLINE Line<4> of_input(const Line<4>& d) {
  return {hn::Sub(d[0], d[2]), hn::Add(d[1], d[2]), hn::Sub(d[2], d[1]), hn::Sub(d[1], d[3])};
}
HWY_INLINE Line<4> of_filter(const Line<3>& g) {
  const Floats ends = hn::Mul(hn::Add(g[0], g[2]), splat(0.5F));
  return {g[0], hn::MulAdd(g[1], splat(0.5F), ends), hn::NegMulAdd(g[1], splat(0.5F), ends), g[2]};
}
HWY_INLINE Line<2> to_output(const Line<4>& m) {
  return {hn::Add(hn::Add(m[0], m[1]), m[2]), hn::Sub(hn::Sub(m[1], m[2]), m[3])};
}
HWY_INLINE Line<4> of_output(const Line<2>& y) {
  return {y[0], hn::Add(y[0], y[1]), hn::Sub(y[0], y[1]), hn::Neg(y[1])};
}
HWY_INLINE Line<3> to_filter(const Line<4>& u) {
  const Floats middle = hn::Mul(hn::Add(u[1], u[2]), splat(0.5F));
  return {hn::Add(u[0], middle), hn::Mul(hn::Sub(u[1], u[2]), splat(0.5F)), hn::Add(middle, u[3])};
}

// Applies `kAlong` to both axes of a square of panel rows. `from` and `to` give each one's address.
template <size_t kFrom, size_t kTo, Line<kTo> (*kAlong)(const Line<kFrom>&)>
HWY_INLINE void transform(const auto& from, const auto& to) {
  for (size_t lane = 0; lane < kPanel; lane += kLanes) {
    std::array<Line<kFrom>, kTo> half;
    HWY_UNROLL(4)
    for (size_t x = 0; x < kFrom; ++x) {
      Line<kFrom> column;
      HWY_UNROLL(4)
      for (size_t y = 0; y < kFrom; ++y) column[y] = hn::LoadU(kF32, from(y, x) + lane);
      const Line<kTo> done = kAlong(column);
      HWY_UNROLL(4)
      for (size_t y = 0; y < kTo; ++y) half[y][x] = done[y];
    }
    HWY_UNROLL(4)
    for (size_t y = 0; y < kTo; ++y) {
      const Line<kTo> done = kAlong(half[y]);
      HWY_UNROLL(4)
      for (size_t x = 0; x < kTo; ++x) hn::StoreU(done[x], kF32, to(y, x) + lane);
    }
  }
}

// One matrix for each point. Odd numbers of cache lines keep rows and points out of the same sets.
struct Points {
  Points(Scratch& scratch, size_t rows, size_t columns)
      : pitch(columns == kPanel ? kPanel
                                : (divide_up(divide_up(columns, kPanel) * kPanel, 16) | 1) * 16),
        stride((divide_up(rows * pitch, 16) | 1) * 16),
        data(scratch.floats(kPoints * stride)) {}

  [[nodiscard]] float* at(size_t point, size_t row) const {
    return data + (point * stride) + (row * pitch);
  }
  [[nodiscard]] auto square(size_t row, size_t column = 0) const {
    return [first = at(0, row) + column, stride = stride](size_t y, size_t x) {
      return first + (((4 * y) + x) * stride);
    };
  }

  size_t pitch;
  size_t stride;
  float* data;
};

struct Factors {
  const float* data;
  size_t row_stride;
  size_t depth_stride;
};

template <size_t kRows>
HWY_NOINLINE void multiply_rows(const Factors left, const float* right, size_t depth, float* to) {
  std::array<Floats, 2 * kRows> sums;
  HWY_UNROLL(12)
  for (size_t i = 0; i < 2 * kRows; ++i) sums[i] = hn::Zero(kF32);
  const float* factors = left.data;
  HWY_UNROLL(2)
  for (size_t k = 0; k < depth; ++k, factors += left.depth_stride, right += kPanel) {
    const Floats low = hn::LoadU(kF32, right);
    const Floats high = hn::LoadU(kF32, right + kLanes);
    HWY_UNROLL(6)
    for (size_t row = 0; row < kRows; ++row) {
      const Floats factor = splat(factors[row * left.row_stride]);
      sums[2 * row] = hn::MulAdd(factor, low, sums[2 * row]);
      sums[(2 * row) + 1] = hn::MulAdd(factor, high, sums[(2 * row) + 1]);
    }
  }
  HWY_UNROLL(12)
  for (size_t i = 0; i < 2 * kRows; ++i) hn::StoreU(sums[i], kF32, to + (i * kLanes));
}

// At each point: `rows` by `depth` factors times a panel, into a panel.
void multiply_points(Factors left, size_t left_stride, const Points& right, size_t rows,
                     size_t depth, const Points& to) {
  constexpr std::array kKernels = {&multiply_rows<1>, &multiply_rows<2>, &multiply_rows<3>,
                                   &multiply_rows<4>, &multiply_rows<5>, &multiply_rows<kTileRows>};
  const float* start = left.data;
  for (size_t point = 0; point < kPoints; ++point) {
    for (size_t row = 0; row < rows; row += kTileRows) {
      left.data = start + (point * left_stride) + (row * left.row_stride);
      kKernels[std::min(kTileRows, rows - row) - 1](left, right.at(point, 0), depth,
                                                    to.at(point, row));
    }
  }
}

// Consecutive rows of tiles, which are counted through all the images.
struct Bands {
  size_t per_image;
  size_t across;  // Tiles in each.
  size_t begin;
  size_t end;

  [[nodiscard]] size_t tiles() const { return (end - begin) * across; }

  [[nodiscard]] Bands part(size_t index, size_t parts) const {
    return {.per_image = per_image,
            .across = across,
            .begin = begin + (index * (end - begin) / parts),
            .end = begin + ((index + 1) * (end - begin) / parts)};
  }

  // With the image, its first band and how many, and the number of tiles that came before.
  void for_each_image(const auto& visit) const {
    for (size_t band = begin; band < end;) {
      const size_t count = std::min(end - band, per_image - (band % per_image));
      visit(band / per_image, band % per_image, count, (band - begin) * across);
      band += count;
    }
  }
};

// Transforms the square of `kSize` pixels at each tile, into the rows of `to` from `first` on.
template <size_t kSize, Line<4> (*kAlong)(const Line<kSize>&)>
void transform_tiles(const Images& images, size_t channel, Padding padding, const Bands& bands,
                     const Points& to, size_t first, size_t column) {
  static constexpr std::array<float, kPanel> kZeros = {};
  Scratch scratch;
  bands.for_each_image([&](size_t image, size_t band, size_t count, size_t tile) HWY_ATTR {
    const size_t top = std::max(2 * band, padding.rows) - padding.rows;
    const size_t rows =
        std::min(images.height, (2 * (band + count)) + kSize - 2 - padding.rows) - top;
    float* pixels = scratch.floats(panel_size(rows * images.width));
    load_patch(images, {.image = image, .channel = channel, .row = top, .rows = rows}, pixels);
    for (size_t down = band; down < band + count; ++down) {
      for (size_t across = 0; across < bands.across; ++across) {
        // A position in the padding before the image wraps round, and so is past its end too.
        const auto pixel = [=, width = images.width](size_t y, size_t x) {
          y += (2 * down) - padding.rows - top;
          x += (2 * across) - padding.columns;
          return y < rows && x < width ? pixels + (((y * width) + x) * kPanel) : kZeros.data();
        };
        transform<kSize, 4, kAlong>(pixel, to.square(first + tile++, column));
      }
    }
  });
}

void write_tiles(const Points& from, const Bands& bands, size_t channel,
                 const WrittenImages& output) {
  Scratch scratch;
  std::array<float, kPanel> past_the_edge;
  bands.for_each_image([&](size_t image, size_t band, size_t count, size_t tile) HWY_ATTR {
    const size_t rows = std::min(2 * count, output.height - (2 * band));
    float* pixels = scratch.floats(panel_size(rows * output.width));
    for (size_t down = 0; down < count; ++down) {
      for (size_t across = 0; across < bands.across; ++across) {
        const auto pixel = [&, width = output.width](size_t y, size_t x) {
          y += 2 * down;
          x += 2 * across;
          return y < rows && x < width ? pixels + (((y * width) + x) * kPanel)
                                       : past_the_edge.data();
        };
        transform<4, 2, to_output>(from.square(tile++), pixel);
      }
    }
    store_patch(pixels, {.image = image, .channel = channel, .row = 2 * band, .rows = rows},
                output);
  });
}

// With `mirrored`, the filters that take the output's gradient to the input's.
void transform_filters(ConstSpan filters, bool mirrored, size_t depth, size_t channels,
                       size_t channel, const Points& to) {
  const size_t count = std::min(kPanel, channels - channel);
  Scratch scratch;
  float* taps = scratch.floats(panel_size(depth * kTaps));
  if (!mirrored) {
    const size_t length = depth * kTaps;
    gather_lines(filters.data,
                 {.dtype = filters.dtype,
                  .offset = channel * length,
                  .stride = length,
                  .count = count,
                  .length = length},
                 taps);
  }
  std::array<float, (kPanel + 1) * kTaps> run = {};
  for (size_t k = 0; k < depth; ++k) {
    if (mirrored) {
      widen(filters.dtype, filters.data, ((k * channels) + channel) * kTaps, 1, count * kTaps,
            run.data());
      for (size_t tap = 0; tap < kTaps; tap += 4) {
        for (size_t i = 0; i < kPanel; i += 4) {
          transpose_square(&run[(i * kTaps) + tap], kTaps, taps + (tap * kPanel) + i, kPanel);
        }
      }
    }
    const auto tap = [=](size_t y, size_t x) {
      return taps + ((mirrored ? kTaps - 1 - ((3 * y) + x) : (k * kTaps) + (3 * y) + x) * kPanel);
    };
    transform<3, 4, of_filter>(tap, to.square(k));
  }
}

// Calls `task(channel, index, parts)` for each panel, cut into parts if threads outnumber panels.
void for_each_panel(size_t channels, const Threads& threads, const auto& task) {
  const size_t panels = divide_up(channels, kPanel);
  const size_t parts = divide_up(threads.count, panels);
  for_each_task(threads, panels * parts,
                [&](size_t i) HWY_ATTR { task(i % panels * kPanel, i / panels, parts); });
}

// Calls `use` with each chunk and its transformed input. The chunks do not depend on the threads.
void for_each_chunk_of(const Images& input, Padding padding, const Threads& threads,
                       const auto& use) {
  constexpr size_t kChunkTiles = 240;
  const size_t per_image = divide_up(input.height + (2 * padding.rows) - 2, 2);
  const Bands all = {.per_image = per_image,
                     .across = divide_up(input.width + (2 * padding.columns) - 2, 2),
                     .begin = 0,
                     .end = input.count * per_image};
  const size_t chunks = std::min(all.end, divide_up(all.tiles(), kChunkTiles));
  Scratch scratch;
  for (size_t i = 0; i < chunks; ++i) {
    const Bands chunk = all.part(i, chunks);
    const Points points(scratch, chunk.tiles(), input.channels);
    for_each_panel(
        input.channels, threads, [&](size_t channel, size_t index, size_t parts) HWY_ATTR {
          const Bands part = chunk.part(index, parts);
          transform_tiles<4, of_input>(input, channel, padding, part, points,
                                       (part.begin - chunk.begin) * chunk.across, channel);
        });
    use(chunk, points);
  }
}

void convolve(const Images& input, ConstSpan filters, bool mirrored, const float* bias,
              Padding padding, const WrittenImages& output, const Threads& threads) {
  for_each_chunk_of(
      input, padding, threads, [&](const Bands& chunk, const Points& inputs) HWY_ATTR {
        for_each_panel(
            output.channels, threads, [&](size_t channel, size_t index, size_t parts) HWY_ATTR {
              std::array<Scratch, 2> scratch;
              const Bands part = chunk.part(index, parts);
              const Points weights(scratch[0], input.channels, kPanel);
              const Points products(scratch[1], part.tiles(), kPanel);
              transform_filters(filters, mirrored, input.channels, output.channels, channel,
                                weights);
              const float* first = inputs.at(0, (part.begin - chunk.begin) * chunk.across);
              multiply_points({.data = first, .row_stride = inputs.pitch, .depth_stride = 1},
                              inputs.stride, weights, part.tiles(), input.channels, products);
              // This point is added to each of a tile's outputs once.
              constexpr size_t kCommonPoint = 5;
              const size_t biases =
                  bias == nullptr ? 0 : std::min(kPanel, output.channels - channel);
              for (size_t tile = 0; tile < part.tiles(); ++tile) {
                for (size_t i = 0; i < biases; ++i)
                  products.at(kCommonPoint, tile)[i] += bias[channel + i];
              }
              write_tiles(products, part, channel, output);
            });
      });
}

void differentiate_filters(const Images& input, const Images& gradient, Padding padding,
                           float* result, const Threads& threads) {
  for_each_chunk_of(
      input, padding, threads, [&](const Bands& chunk, const Points& inputs) HWY_ATTR {
        for_each_panel(
            gradient.channels, threads, [&](size_t channel, size_t index, size_t parts) HWY_ATTR {
              std::array<Scratch, 3> scratch;
              const size_t first = index * input.channels / parts;
              const size_t rows = ((index + 1) * input.channels / parts) - first;
              const Points slopes(scratch[0], chunk.tiles(), kPanel);
              const Points sums(scratch[1], rows, kPanel);
              transform_tiles<2, of_output>(gradient, channel, {}, chunk, slopes, 0, 0);
              multiply_points(
                  {.data = inputs.data + first, .row_stride = 1, .depth_stride = inputs.pitch},
                  inputs.stride, slopes, rows, chunk.tiles(), sums);
              float* taps = scratch[2].floats(panel_size(rows * kTaps));
              for (size_t row = 0; row < rows; ++row) {
                const auto tap = [=](size_t y, size_t x) {
                  return taps + (((row * kTaps) + (3 * y) + x) * kPanel);
                };
                transform<4, 3, to_filter>(sums.square(row), tap);
              }
              const Lines lines = {.dtype = Dtype::fp32,
                                   .offset = ((channel * input.channels) + first) * kTaps,
                                   .stride = input.channels * kTaps,
                                   .count = std::min(kPanel, gradient.channels - channel),
                                   .length = rows * kTaps};
              scatter_lines(taps, lines, result, /*adds=*/chunk.begin > 0);
            });
      });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(convolve);
HWY_EXPORT(differentiate_filters);

void winograd(const Images& input, ConstSpan filters, const float* bias, Padding padding,
              const WrittenImages& output, const Threads& threads) {
  HWY_DYNAMIC_DISPATCH(convolve)(input, filters, false, bias, padding, output, threads);
}

void winograd_input_gradient(const Images& gradient, ConstSpan filters, Padding padding,
                             const WrittenImages& result, const Threads& threads) {
  const Padding rest = {.rows = 2 - padding.rows, .columns = 2 - padding.columns};
  HWY_DYNAMIC_DISPATCH(convolve)(gradient, filters, true, nullptr, rest, result, threads);
}

void winograd_filter_gradient(const Images& input, const Images& gradient, Padding padding,
                              float* result, const Threads& threads) {
  HWY_DYNAMIC_DISPATCH(differentiate_filters)(input, gradient, padding, result, threads);
}

}  // namespace mezzo::kernels
#endif
