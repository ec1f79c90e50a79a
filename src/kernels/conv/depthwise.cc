#include "kernels/conv/depthwise.h"

#include <algorithm>
#include <array>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/depthwise.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/conv/panels-inl.h"

// A task takes one panel of channels of one image. All three passes walk over the same pairs of an
// output pixel and the input pixel under one tap, and differ only in what they add to.

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

struct Plane {
  float* data;
  size_t height;
  size_t width;
};

template <class Pointer>
Plane plane_for(const DenseImages<Pointer>& images, Scratch& scratch) {
  return {.data = scratch.floats(panel_size(images.pixels())),
          .height = images.height,
          .width = images.width};
}

Plane load_plane(const Images& images, size_t image, size_t channel, Scratch& scratch) {
  const Plane plane = plane_for(images, scratch);
  load_patch(images, {.image = image, .channel = channel, .row = 0, .rows = images.height},
             plane.data);
  return plane;
}

void store_plane(const Plane& plane, size_t image, size_t channel, const WrittenImages& images) {
  store_patch(plane.data, {.image = image, .channel = channel, .row = 0, .rows = plane.height},
              images);
}

Lines filter_lines(const Filters& c, Dtype dtype, size_t channels, size_t channel) {
  const size_t taps = c.taps();
  return {.dtype = dtype,
          .offset = channel * taps,
          .stride = taps,
          .count = std::min(kPanel, channels - channel),
          .length = taps};
}

float* load_filters(const Filters& c, size_t channels, size_t channel, Scratch& scratch) {
  const Lines lines = filter_lines(c, c.weights.dtype, channels, channel);
  float* taps = scratch.floats(panel_size(lines.length));
  gather_lines(c.weights.data, lines, taps);
  return taps;
}

// Calls `visit(tap, input, output, count)` for each run of pixels in a row of the output.
HWY_INLINE void for_each_run(const Filters& c, const Plane& input, const Plane& output,
                             const auto& visit) {
  thread_local std::vector<Reach> reaches;
  reaches.clear();
  for (size_t x = 0; x < c.across.taps; ++x) {
    reaches.emplace_back(c.across.offset(x), c.across.stride, input.width, output.width);
  }
  for (size_t row = 0; row < output.height; ++row) {
    for (size_t y = 0; y < c.down.taps; ++y) {
      // A row in the padding above wraps round, and so is past the end too.
      const size_t source = (row * c.down.stride) + (y * c.down.dilation) - c.down.padding;
      if (source >= input.height) continue;
      size_t tap = y * c.across.taps;
      for (const Reach& reach : reaches) {
        visit(tap++ * kPanel, input.data + (((source * input.width) + reach.source) * kPanel),
              output.data + (((row * output.width) + reach.begin) * kPanel), reach.count);
      }
    }
  }
}

// to += from * tap, for `count` pixels that lie the given numbers of pixels apart.
HWY_INLINE void add_run(const float* tap, const float* from, size_t from_step, float* to,
                        size_t to_step, size_t count) {
  const Floats low = hn::LoadU(kF32, tap);
  const Floats high = hn::LoadU(kF32, tap + kLanes);
  for (size_t i = 0; i < count; ++i, from += from_step * kPanel, to += to_step * kPanel) {
    hn::StoreU(hn::MulAdd(hn::LoadU(kF32, from), low, hn::LoadU(kF32, to)), kF32, to);
    hn::StoreU(hn::MulAdd(hn::LoadU(kF32, from + kLanes), high, hn::LoadU(kF32, to + kLanes)), kF32,
               to + kLanes);
  }
}

void convolve_panel(const Filters& c, const Images& input, const float* bias,
                    const WrittenImages& output, size_t image, size_t channel) {
  std::array<Scratch, 3> scratch;
  const Plane from = load_plane(input, image, channel, scratch[0]);
  const Plane to = plane_for(output, scratch[1]);
  const float* taps = load_filters(c, input.channels, channel, scratch[2]);
  std::array<float, kPanel> start = {};
  if (bias != nullptr) {
    std::copy_n(bias + channel, std::min(kPanel, input.channels - channel), start.begin());
  }
  for (size_t i = 0; i < output.pixels(); ++i) std::ranges::copy(start, to.data + (i * kPanel));
  for_each_run(c, from, to, [&](size_t tap, float* in, float* out, size_t count) HWY_ATTR {
    add_run(taps + tap, in, c.across.stride, out, 1, count);
  });
  store_plane(to, image, channel, output);
}

void differentiate_input_panel(const Filters& c, const Images& gradient,
                               const WrittenImages& result, size_t image, size_t channel) {
  std::array<Scratch, 3> scratch;
  const Plane sums = plane_for(result, scratch[0]);
  const Plane slopes = load_plane(gradient, image, channel, scratch[1]);
  const float* taps = load_filters(c, gradient.channels, channel, scratch[2]);
  std::fill_n(sums.data, result.pixels() * kPanel, 0.0F);
  for_each_run(c, sums, slopes, [&](size_t tap, float* in, float* out, size_t count) HWY_ATTR {
    add_run(taps + tap, out, 1, in, c.across.stride, count);
  });
  store_plane(sums, image, channel, result);
}

// Writes this image's part of the gradient.
void differentiate_filter_panel(const Filters& c, const Images& input, const Images& gradient,
                                float* result, size_t image, size_t channel) {
  std::array<Scratch, 3> scratch;
  const Plane from = load_plane(input, image, channel, scratch[0]);
  const Plane slopes = load_plane(gradient, image, channel, scratch[1]);
  const Lines lines = filter_lines(c, Dtype::fp32, input.channels, channel);
  float* sums = scratch[2].floats(panel_size(lines.length));
  std::fill_n(sums, panel_size(lines.length), 0.0F);
  const size_t step = c.across.stride * kPanel;
  for_each_run(c, from, slopes, [&](size_t tap, float* in, float* out, size_t count) HWY_ATTR {
    Floats low = hn::Zero(kF32);
    Floats high = low;
    for (size_t i = 0; i < count; ++i, in += step, out += kPanel) {
      low = hn::MulAdd(hn::LoadU(kF32, in), hn::LoadU(kF32, out), low);
      high = hn::MulAdd(hn::LoadU(kF32, in + kLanes), hn::LoadU(kF32, out + kLanes), high);
    }
    hn::StoreU(hn::Add(low, hn::LoadU(kF32, sums + tap)), kF32, sums + tap);
    hn::StoreU(hn::Add(high, hn::LoadU(kF32, sums + tap + kLanes)), kF32, sums + tap + kLanes);
  });
  scatter_lines(sums, lines, result);
}

size_t panel_width() { return kPanel; }

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {
namespace {

HWY_EXPORT(convolve_panel);
HWY_EXPORT(differentiate_input_panel);
HWY_EXPORT(differentiate_filter_panel);
HWY_EXPORT(panel_width);

void for_each_panel(const Images& images, const Threads& threads,
                    const std::function<void(size_t, size_t)>& task) {
  const size_t width = HWY_DYNAMIC_DISPATCH(panel_width)();
  const size_t panels = divide_up(images.channels, width);
  for_each_row(threads, images.count * panels, 4 * width * images.pixels(),
               [&](size_t i) { task(i / panels, i % panels * width); });
}

}  // namespace

void depthwise(const Filters& filters, const Images& input, const float* bias,
               const WrittenImages& output, const Threads& threads) {
  for_each_panel(input, threads, [&](size_t image, size_t channel) {
    HWY_DYNAMIC_DISPATCH(convolve_panel)(filters, input, bias, output, image, channel);
  });
}

void depthwise_input_gradient(const Filters& filters, const Images& gradient,
                              const WrittenImages& result, const Threads& threads) {
  for_each_panel(gradient, threads, [&](size_t image, size_t channel) {
    HWY_DYNAMIC_DISPATCH(differentiate_input_panel)(filters, gradient, result, image, channel);
  });
}

void depthwise_filter_gradient(const Filters& filters, const Images& input, const Images& gradient,
                               float* result, const Threads& threads) {
  const size_t size = filters.weights.size;
  std::vector<float> parts(input.count * size);
  for_each_panel(input, threads, [&](size_t image, size_t channel) {
    HWY_DYNAMIC_DISPATCH(differentiate_filter_panel)(filters, input, gradient, &parts[image * size],
                                                     image, channel);
  });
  std::fill_n(result, size, 0.0F);
  for (size_t image = 0; image < input.count; ++image) {
    for (size_t i = 0; i < size; ++i) result[i] += parts[(image * size) + i];
  }
}

}  // namespace mezzo::kernels
#endif
