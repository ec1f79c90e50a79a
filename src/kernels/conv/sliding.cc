#include "kernels/conv/sliding.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/sliding.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"
#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kPixels = 8;

using Totals = std::array<Floats, kPixels>;

constexpr float neutral(Folding folding) { return folding == Folding::max ? kMinusInfinity : 0; }

template <Folding kFolding>
HWY_INLINE Floats folded(Floats total, Floats pixel, Floats weight) {
  if constexpr (kFolding == Folding::max) return larger(total, pixel);
  return kFolding == Folding::sum ? hn::Add(total, pixel) : hn::MulAdd(pixel, weight, total);
}

// Folds one line into the totals of eight pixels. With `kTaps`, the window's shape is known, and
// each number is widened once for all the taps that read it. Otherwise it may be any.
template <Folding kFolding, class Format, int kTaps, int kStride, bool kAtEdge>
HWY_INLINE void fold_line(const Slider& slider, const WindowLine& line, std::int64_t start, auto at,
                          Totals& totals) {
  const auto pixel = [&](std::int64_t x) HWY_ATTR {
    if (kAtEdge && static_cast<size_t>(x) >= static_cast<size_t>(slider.width))
      return splat(neutral(kFolding));
    return Format::load(advanced<Format>(slider.input, line.input + (x * slider.pixel_stride)), at);
  };
  const auto weight = [&](std::int64_t tap) HWY_ATTR {
    if constexpr (kFolding != Folding::weighted_sum) return splat(0);
    return Fp32::load(slider.weights + line.weights + (tap * slider.tap_stride), at);
  };
  if constexpr (kTaps == 0) {
    for (std::int64_t tap = 0; tap < slider.taps; ++tap) {
      const Floats factor = weight(tap);
      HWY_UNROLL(8)
      for (std::int64_t i = 0; i < kPixels; ++i) {
        totals[i] = folded<kFolding>(
            totals[i], pixel(start + (tap * slider.dilation) + (i * slider.stride)), factor);
      }
    }
  } else {
    std::array<Floats, kTaps> factors;
    HWY_UNROLL(8)
    for (int tap = 0; tap < kTaps; ++tap) factors[tap] = weight(tap);
    HWY_UNROLL(24)
    for (int x = 0; x < ((kPixels - 1) * kStride) + kTaps; ++x) {
      const Floats number = pixel(start + x);
      HWY_UNROLL(8)
      for (int tap = 0; tap < kTaps; ++tap) {
        const int i = (x - tap) / kStride;
        if (x >= tap && (x - tap) % kStride == 0 && i < kPixels)
          totals[i] = folded<kFolding>(totals[i], number, factors[tap]);
      }
    }
  }
}

template <Folding kFolding, class Format, int kTaps, int kStride, bool kAtEdge>
HWY_INLINE void fold_pixels(const Slider& slider, std::int64_t start, auto at, float* to) {
  Totals totals;
  HWY_UNROLL(8)
  for (Floats& total : totals) total = splat(neutral(kFolding));
  for (const WindowLine& line : slider.lines) {
    fold_line<kFolding, Format, kTaps, kStride, kAtEdge>(slider, line, start, at, totals);
  }
  HWY_UNROLL(8)
  for (size_t i = 0; i < kPixels; ++i)
    hn::StoreU(totals[i], kF32, to + (i * slider.pitch) + at.index);
}

template <Folding kFolding, class Format, int kTaps = 0, int kStride = 0>
HWY_NOINLINE void slide_along(const Slider& given) {
  const Slider slider = given;
  const std::int64_t reach =
      ((kPixels - 1) * slider.stride) + ((slider.taps - 1) * slider.dilation);
  for (size_t pixel = 0; pixel < slider.pixels; pixel += kPixels) {
    const std::int64_t start = slider.start + (static_cast<std::int64_t>(pixel) * slider.stride);
    float* to = slider.to + (pixel * slider.pitch);
    const bool is_inside = start >= 0 && start + reach < slider.width;
    Whole at = {};
    for (; at.index + kLanes <= slider.channels; at.index += kLanes) {
      is_inside ? fold_pixels<kFolding, Format, kTaps, kStride, false>(slider, start, at, to)
                : fold_pixels<kFolding, Format, kTaps, kStride, true>(slider, start, at, to);
    }
    if (at.index == slider.channels) continue;
    const Tail rest = {.index = at.index, .count = slider.channels - at.index};
    fold_pixels<kFolding, Format, kLanes >= 16 ? kTaps : 0, kStride, true>(slider, start, rest, to);
  }
}

template <class Format>
void slide_any(const Slider& slider) {
  using enum Folding;
  static constexpr std::array kKernels = {slide_along<weighted_sum, Format>,
                                          slide_along<sum, Format>, slide_along<max, Format>};
  kKernels.at(static_cast<size_t>(slider.folding))(slider);
}

template <int kTaps, int kStride>
bool slides_as(const Slider& slider) {
  const bool fits = slider.taps == kTaps && slider.stride == kStride;
  if (fits) slide_along<Folding::weighted_sum, Bf16, kTaps, kStride>(slider);
  return fits;
}

void slide_line(const Slider& slider) {
  if (slider.dtype == Dtype::fp32) {
    slide_any<Fp32>(slider);
    return;
  }
  if constexpr (kLanes >= 8 || !HWY_ARCH_X86) {
    if (slider.folding == Folding::weighted_sum && slider.dilation == 1 &&
        (slides_as<3, 1>(slider) || slides_as<3, 2>(slider) || slides_as<5, 1>(slider) ||
         slides_as<5, 2>(slider) || slides_as<7, 1>(slider))) {
      return;
    }
  }
  slide_any<Bf16>(slider);
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(slide_line);

void slide(const Slider& slider) { HWY_DYNAMIC_DISPATCH(slide_line)(slider); }

}  // namespace mezzo::kernels
#endif
