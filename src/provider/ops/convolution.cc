#include "provider/ops/convolution.h"

#include <algorithm>
#include <cstring>
#include <format>

#include "kernels/nn/reductions.h"
#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

using kernels::Scratch;

struct Images {
  Images(const Host& host, const Tensor& input, Element type, const Sliding& sliding)
      : slides(slides_of(sliding, input.shape)),
        tensor(arranged(host, input, type, channels_last(input.rank()))) {}

  [[nodiscard]] std::size_t channels() const { return tensor.shape[1]; }

  [[nodiscard]] Source result(std::size_t columns) const {
    Source source = {.shape = {tensor.shape[0], columns},
                     .order = channels_last(tensor.rank()),
                     .columns = columns};
    for (const Slide& slide : slides) source.shape.push_back(slide.output);
    return source;
  }

  [[nodiscard]] std::size_t result_pixels() const { return count_of(result(1).shape); }

  [[nodiscard]] std::size_t taps() const {
    std::size_t count = 1;
    for (const Slide& slide : slides) count *= slide.taps;
    return count;
  }

  std::vector<Slide> slides;
  Tensor tensor;
};

bool is_identity(const Slide& slide) {
  return slide.taps == 1 && slide.stride == 1 && slide.before == 0 && slide.after == 0;
}

// Each row gets what one window sees of `width` channels, from the one at `from` on.
void unfold(const Images& images, const std::uint16_t* from, std::size_t width, const Range& rows,
            std::uint16_t* to) {
  const Slide& last = images.slides.back();
  const std::size_t channels = images.channels();
  const bool in_one_run = last.dilation == 1 && width == channels;
  Window window(images.slides, rows.first);
  for (std::size_t row = 0; row < rows.count; ++row, window.advance()) {
    const std::int64_t inside = window.end() - window.begin();
    const std::int64_t step = in_one_run ? inside : 1;
    for (const std::int64_t line : window.lines()) {
      if (line == Window::kPadding || inside < last.taps) std::fill_n(to, last.taps * width, 0);
      for (auto tap = window.begin(); line != Window::kPadding && tap < window.end(); tap += step) {
        std::memcpy(to + (tap * width), from + ((line + window.place(tap)) * channels),
                    step * width * sizeof(*to));
      }
      to += last.taps * width;
    }
  }
}

void multiply_windows(const Host& host, const Images& images, const Packed& filters,
                      std::size_t groups, std::size_t outputs, const Sink& sink) {
  const std::size_t width = images.channels() / groups;
  const std::size_t depth = images.taps() * width;
  const bool in_place = std::ranges::all_of(images.slides, is_identity);
  const auto left = [&](const Range& rows, Scratch& scratch) -> LeftRows {
    const auto* from = static_cast<const std::uint16_t*>(images.tensor.at(rows.matrix * width));
    if (in_place) {
      return {.data = from + (rows.first * images.channels()), .pitch = images.channels()};
    }
    std::uint16_t* to = halves(scratch, rows.count * depth);
    unfold(images, from, width, rows, to);
    return {.data = to, .pitch = depth};
  };
  const auto right = [&](const Range& columns, Scratch&) {
    return filters.panels(columns.matrix, columns.first);
  };
  multiply(host,
           {.batch = groups,
            .rows = images.result_pixels(),
            .columns = outputs / groups,
            .depth = depth,
            .side_by_side = true,
            .left = left,
            .right = right},
           sink);
}

void list_taps(const Images& images, const Window& window, const float* weights,
               std::vector<kernels::Tap>& taps) {
  const std::size_t channels = images.channels();
  const std::size_t pitch = weights == nullptr ? 0 : channels;
  taps.clear();
  for (const std::int64_t line : window.lines()) {
    for (auto tap = window.begin(); line != Window::kPadding && tap < window.end(); ++tap) {
      taps.push_back(
          {.offset = (line + window.place(tap)) * channels, .weights = weights + (tap * pitch)});
    }
    weights += images.slides.back().taps * pitch;
  }
}

// Each channel by itself, through `reduce(pixels, window, to)`.
void reduce_windows(const Host& host, const Images& images, const float* weights, const Sink& sink,
                    const auto& reduce) {
  constexpr std::size_t kWorthTask = std::size_t{1} << 16;
  const std::size_t channels = images.channels();
  const std::size_t pixels = images.result_pixels();
  const std::size_t run = kernels::divide_up(kWorthTask, channels * images.taps());
  kernels::for_each_task(host.threads, kernels::divide_up(pixels, run), [&](std::size_t task) {
    Scratch scratch;
    const Block block = {.row = task * run,
                         .rows = std::min(run, pixels - (task * run)),
                         .columns = channels,
                         .data = scratch.floats(run * channels),
                         .pitch = channels};
    std::vector<kernels::Tap> taps;
    Window window(images.slides, block.row);
    for (std::size_t row = 0; row < block.rows; ++row, window.advance()) {
      list_taps(images, window, weights, taps);
      reduce(kernels::Pixels{.data = images.tensor.data,
                             .dtype = images.tensor.dtype(),
                             .channels = channels,
                             .taps = taps},
             window, block.data + (row * channels));
    }
    sink(block);
  });
}

std::vector<std::int64_t> spatial_sizes(const Shape& shape) {
  return {shape.begin() + std::min<std::ptrdiff_t>(2, std::ssize(shape)), shape.end()};
}

}  // namespace

Filters::Filters(const Host& host, const Tensor& weights, std::int64_t groups)
    : shape(weights.shape), groups(groups) {
  if (shape.size() < 3 || groups < 1 || shape[0] % this->groups != 0) {
    throw InputError(
        std::format("weights of shape {} are no filters for {} groups", text_of(shape), groups));
  }
  const std::size_t depth = count_of(Shape(shape.begin() + 1, shape.end()));
  const Tensor by_filter = reshaped(host, permuted(weights, channels_last(shape.size())),
                                    {this->groups, shape[0] / this->groups, depth});
  if (groups > 1 && shape[0] == this->groups && shape[1] == 1) {
    by_tap = allocate(host, Element::fp32, by_filter.shape, {2, 1, 0});
    copy(host, by_filter, by_tap, {2, 1, 0});
  } else {
    packed.emplace(host, permuted(by_filter, {0, 2, 1}));
  }
}

Source convolve(const Host& host, const Tensor& input, const Filters& filters, Sliding sliding) {
  const std::vector<std::int64_t> kernel = spatial_sizes(filters.shape);
  if (input.rank() != filters.shape.size() || input.shape[1] != filters.shape[1] * filters.groups ||
      (!sliding.kernel.empty() && sliding.kernel != kernel)) {
    throw InputError(std::format("an input of shape {} does not fit {} groups of the filters {}",
                                 text_of(input.shape), filters.groups, text_of(filters.shape)));
  }
  sliding.kernel = kernel;
  Images images(host, input, filters.packed ? Element::bf16 : input.type, sliding);
  Source source = images.result(filters.shape[0]);
  source.produce = [&host, filters, images = std::move(images)](const Sink& sink) {
    if (filters.packed) {
      multiply_windows(host, images, *filters.packed, filters.groups, filters.shape[0], sink);
      return;
    }
    reduce_windows(host, images, static_cast<const float*>(filters.by_tap.data), sink,
                   [](const kernels::Pixels& pixels, const Window&, float* to) {
                     kernels::weigh_pixels(pixels, to);
                   });
  };
  return source;
}

Source pool(const Host& host, const Tensor& input, Pooling pooling, Sliding sliding) {
  if (sliding.kernel.empty()) sliding.kernel = spatial_sizes(input.shape);
  Images images(host, input, input.type, sliding);
  Source source = images.result(images.channels());
  const auto reduce = [pooling](const kernels::Pixels& pixels, const Window& window, float* to) {
    if (pooling == Pooling::largest) {
      kernels::largest_of_pixels(pixels, to);
    } else {
      kernels::average_pixels(
          pixels, pooling == Pooling::average ? pixels.taps.size() : window.padded_size(), to);
    }
  };
  source.produce = [&host, reduce, images = std::move(images)](const Sink& sink) {
    reduce_windows(host, images, nullptr, sink, reduce);
  };
  return source;
}

}  // namespace mezzo::provider
