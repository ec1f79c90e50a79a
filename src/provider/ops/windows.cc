#include "provider/ops/windows.h"

#include <algorithm>
#include <format>

#include "kernels/gemm/packed.h"
#include "mezzo/error.h"
#include "provider/program/copy.h"

namespace mezzo::provider {
namespace {

// 0 if `a` is not positive.
std::int64_t steps_to_pass(std::int64_t a, std::int64_t step) {
  if (a <= 0) return 0;
  return step == 1 ? a : (a + step - 1) / step;
}

void require_fit(const std::vector<std::int64_t>& list, const char* name, std::size_t size,
                 std::int64_t least, const Shape& input) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;
  const auto in_range = [&](std::int64_t number) { return number >= least && number < kMost; };
  if (list.empty() || (list.size() == size && std::ranges::all_of(list, in_range))) return;
  throw InputError(std::format("an input of shape {} needs {} of {} numbers, each at least {}",
                               text_of(input), name, size, least));
}

// Sets the padding and the size of the output. False if the window does not fit.
bool lay_out(const Sliding& sliding, Slide& slide) {
  const std::int64_t reach = slide.reach();
  if (sliding.auto_pad.starts_with("SAME")) {
    slide.output = steps_to_pass(slide.input, slide.stride);
    // With a stride beyond the window it is negative, and the CPU provider's Conv then adds one.
    std::int64_t total = ((slide.output - 1) * slide.stride) + reach - slide.input;
    if (total < 0 && !sliding.is_pool) ++total;
    slide.before = (total + (sliding.auto_pad == "SAME_LOWER" ? 1 : 0)) / 2;
    slide.after = total - slide.before;
    return true;
  }
  if (sliding.auto_pad == "VALID") slide.before = slide.after = 0;
  const std::int64_t room =
      slide.before + slide.input + slide.after - reach + (sliding.ceil_mode ? slide.stride - 1 : 0);
  slide.output = (room / slide.stride) + 1;
  if (sliding.ceil_mode && (slide.output - 1) * slide.stride >= slide.before + slide.input) {
    --slide.output;
  }
  // A pool may overhang its input, as in the CPU provider.
  return room >= 0 || (sliding.is_pool && slide.output >= 0);
}

// The windows of a result's pixels. A line goes along the last spatial axis.
struct Lines {
  std::vector<Slide> slides;
  Shape strides;  // Of the image.
  std::size_t channels;

  // Each axis turns every line so far into one for each of its taps that is not padding.
  void list(std::size_t line, Few<kernels::WindowLine, 16>& lines) const {
    lines.assign(1, {});
    std::size_t tap_stride = channels * slides.back().taps;
    for (std::size_t axis = slides.size() - 1; axis-- > 0;) {
      const Slide& slide = slides[axis];
      const std::int64_t start =
          (static_cast<std::int64_t>(line % slide.output) * slide.stride) - slide.before;
      const std::size_t inner = lines.size();
      for (std::int64_t tap = 0; tap < slide.taps; ++tap) {
        const std::int64_t at = start + (tap * slide.dilation);
        for (std::size_t i = 0; i < inner && at >= 0 && at < slide.input; ++i) {
          lines.push_back({.input = lines[i].input + (at * strides[axis + 2]),
                           .weights = lines[i].weights + (tap * tap_stride)});
        }
      }
      lines.erase(lines.begin(), lines.begin() + static_cast<std::ptrdiff_t>(inner));
      line /= slide.output;
      tap_stride *= slide.taps;
    }
    for (kernels::WindowLine& each : lines) each.input += line * strides[0];
  }
};

// A block is some whole lines of the result, or a piece of one, in some of its channels.
struct Folder {
  Lines lines;
  kernels::Slider slider;
  Address image;
  Address weights;
  std::size_t count;  // Of the lines.
  std::size_t piece;
  std::size_t height;

  [[nodiscard]] std::size_t width() const { return lines.slides.back().output; }
  [[nodiscard]] std::size_t pieces() const { return kernels::divide_up(width(), piece); }
  [[nodiscard]] std::size_t across() const {
    return kernels::divide_up(lines.channels, slider.pitch);
  }
  [[nodiscard]] std::size_t tasks() const {
    return kernels::divide_up(count, height) * pieces() * across();
  }

  void operator()(std::size_t task, const Sink& sink) const {
    const std::size_t column = task % across() * slider.pitch;
    const std::size_t pixel = task / across() % pieces() * piece;
    const std::size_t first = task / across() / pieces() * height;
    const std::size_t end = std::min(first + height, count);
    kernels::Scratch scratch;
    float* results = scratch.floats(((height * piece) + 8) * slider.pitch);
    kernels::Slider part = slider;
    part.input = image.get() + (column * size_of(slider.dtype));
    if (weights.base != nullptr) part.weights = weights.get<float>() + column;
    part.start += static_cast<std::int64_t>(pixel) * slider.stride;
    part.pixels = std::min(piece, width() - pixel);
    part.channels = std::min(slider.pitch, lines.channels - column);
    Few<kernels::WindowLine, 16> window;
    for (std::size_t line = first; line < end; ++line) {
      lines.list(line, window);
      part.lines = {window.data(), window.size()};
      part.to = results + ((line - first) * part.pixels * slider.pitch);
      kernels::slide(part);
    }
    sink({.row = (first * width()) + pixel,
          .column = column,
          .rows = (end - first) * part.pixels,
          .columns = part.channels,
          .data = results});
  }
};

}  // namespace

Sliding::Sliding(const Attributes& attributes)
    : kernel(attributes.list("kernel_shape")),
      strides(attributes.list("strides")),
      dilations(attributes.list("dilations")),
      pads(attributes.list("pads")),
      auto_pad(attributes.text("auto_pad")),
      ceil_mode(attributes.integer("ceil_mode") != 0) {}

void Sliding::check(const Shape& input) const {
  if (input.size() < 3 || kernel.size() + 2 != input.size()) {
    throw InputError(std::format("a window of {} dimensions does not fit an input of shape {}",
                                 kernel.size(), text_of(input)));
  }
  require_fit(kernel, "a window", kernel.size(), 1, input);
  require_fit(strides, "strides", kernel.size(), 1, input);
  require_fit(dilations, "dilations", kernel.size(), 1, input);
  require_fit(pads, "pads", 2 * kernel.size(), 0, input);
}

Slide slide_of(const Sliding& sliding, const Shape& input, std::size_t axis) {
  return {.input = static_cast<std::int64_t>(input[axis + 2]),
          .taps = sliding.kernel[axis],
          .stride = sliding.strides.empty() ? 1 : sliding.strides[axis],
          .dilation = sliding.dilations.empty() ? 1 : sliding.dilations[axis],
          .before = sliding.pads.empty() ? 0 : sliding.pads[axis],
          .after = sliding.pads.empty() ? 0 : sliding.pads[sliding.kernel.size() + axis]};
}

std::vector<Slide> slides_of(const Sliding& sliding, const Shape& input) {
  sliding.check(input);
  std::vector<Slide> slides;
  for (std::size_t i = 0; i < sliding.kernel.size(); ++i) {
    if (!lay_out(sliding, slides.emplace_back(slide_of(sliding, input, i)))) {
      throw InputError(std::format("an input of shape {} is smaller than the window along axis {}",
                                   text_of(input), i + 2));
    }
  }
  return slides;
}

Shape result_shape(std::size_t batch, std::size_t channels, const std::vector<Slide>& slides) {
  Shape shape = {batch, channels};
  for (const Slide& slide : slides) shape.push_back(slide.output);
  return shape;
}

Tensor folded_windows(Planner& planner, Tensor image, const std::vector<Slide>& slides,
                      kernels::Folding folding, const Tensor& weights) {
  constexpr std::size_t kBlock = 4096;
  const Element type = image.type;
  const Order order = channels_last(image.rank());
  const std::size_t channels = image.shape[1];
  if (channels > 1 && image.strides[1] != 1)
    image = arranged(planner, std::move(image), type, order);
  const Shape shape = result_shape(image.shape[0], channels, slides);
  const Slide& last = slides.back();
  const std::size_t pitch = kernels::round_up(std::clamp<std::size_t>(channels, 1, 128), 16);
  const std::size_t width = std::max<std::size_t>(last.output, 1);
  const std::size_t piece = std::min(width, kernels::round_up(kBlock / pitch, 8));
  const Folder folder = {
      .lines = {.slides = slides, .strides = image.strides, .channels = channels},
      .slider = {.folding = folding,
                 .dtype = image.dtype(),
                 .pixel_stride = image.strides.back(),
                 .width = last.input,
                 .start = -last.before,
                 .taps = last.taps,
                 .stride = last.stride,
                 .dilation = last.dilation,
                 .tap_stride = channels,
                 .pitch = pitch},
      .image = planner.address(image),
      .weights = weights.buffer ? planner.address(weights) : Address(),
      .count = count_of(shape) / std::max<std::size_t>(channels, 1) / width,
      .piece = piece,
      .height = piece < width ? 1 : std::max<std::size_t>(kBlock / pitch / width, 1)};
  return from_source({.sizes = permuted(dense_tensor(type, shape, order), order).shape,
                      .pitch = pitch,
                      .tasks = folder.tasks(),
                      .produce = folder,
                      .reads = {std::move(image), weights}},
                     shape, order);
}

}  // namespace mezzo::provider
