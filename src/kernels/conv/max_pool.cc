#include "kernels/conv/max_pool.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/max_pool.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<std::uint8_t, FloatTag> kTaps;

HWY_INLINE Floats load_apart(const float* first, size_t stride) {
  if (stride == 1) return hn::LoadU(kF32, first);
  if (stride == 2)
    return hn::ConcatEven(kF32, hn::LoadU(kF32, first + kLanes), hn::LoadU(kF32, first));
  return hn::GatherIndex(kF32, first,
                         hn::Mul(hn::Iota(kI32, 0), hn::Set(kI32, static_cast<int>(stride))));
}

// The input is widened between borders of minus infinity, with room for a last whole vector.
void pool_planes(const MaxPool& given, const Images& input, const WrittenImages& output,
                 std::uint8_t* taps, size_t first, size_t end) {
  const auto [down, across] = given;
  const size_t pitch = std::max(input.width + across.padding,
                                ((output.width + kLanes) * across.stride) + across.taps);
  const size_t height =
      std::max(input.height + down.padding, ((output.height - 1) * down.stride) + down.taps);
  Scratch scratch;
  float* plane = scratch.floats(pitch * height);
  std::fill_n(plane, pitch * height, kMinusInfinity);
  with_format(input.dtype, [&]<class Format>(Format) HWY_ATTR {
    for (size_t index = first; index < end; ++index) {
      for (size_t y = 0; y < input.height; ++y) {
        widen<Format>(input.data, (index * input.pixels()) + (y * input.width), 1, input.width,
                      plane + ((y + down.padding) * pitch) + across.padding);
      }
      for (size_t y = 0; y < output.height; ++y) {
        const size_t line = (index * output.pixels()) + (y * output.width);
        for_each_vector(0, output.width, [&](auto at) HWY_ATTR {
          const float* corner = plane + (y * down.stride * pitch) + (at.index * across.stride);
          Floats largest = splat(kMinusInfinity);
          auto best = hn::Zero(kI32);
          int tap = 0;
          for (size_t i = 0; i < down.taps; ++i) {
            for (size_t j = 0; j < across.taps; ++j, ++tap) {
              const Floats number = load_apart(corner + (i * pitch) + j, across.stride);
              const auto wins = hn::Or(hn::Gt(number, largest), hn::IsNaN(number));
              largest = hn::IfThenElse(wins, number, largest);
              best = hn::IfThenElse(hn::RebindMask(kI32, wins), hn::Set(kI32, tap), best);
            }
          }
          Format::store(largest, advanced<Format>(output.data, line), at);
          at.store(hn::DemoteTo(kTaps, best), kTaps, taps + line);
        });
      }
    }
  });
}

void scatter_planes(const MaxPool& given, const Images& gradient, const std::uint8_t* taps,
                    const WrittenImages& result, size_t first, size_t end) {
  const auto [down, across] = given;
  std::array<std::array<std::uint8_t, 2>, 256> places = {};
  for (size_t tap = 0; tap < down.taps * across.taps; ++tap)
    places[tap] = {static_cast<std::uint8_t>(tap / across.taps),
                   static_cast<std::uint8_t>(tap % across.taps)};
  Scratch scratch;
  float* sums = scratch.floats(result.pixels() + gradient.pixels());
  float* slopes = sums + result.pixels();
  for (size_t index = first; index < end; ++index) {
    std::fill_n(sums, result.pixels(), 0);
    widen(gradient.dtype, gradient.data, index * gradient.pixels(), 1, gradient.pixels(), slopes);
    const std::uint8_t* own = taps + (index * gradient.pixels());
    for (size_t y = 0, i = 0; y < gradient.height; ++y) {
      for (size_t x = 0; x < gradient.width; ++x, ++i) {
        // A window of minus infinity alone names its first tap, which may be padding.
        const size_t row =
            std::max((y * down.stride) + places[own[i]][0], down.padding) - down.padding;
        const size_t column =
            std::max((x * across.stride) + places[own[i]][1], across.padding) - across.padding;
        sums[(row * result.width) + column] += slopes[i];
      }
    }
    narrow(sums, result.pixels(), result.dtype, result.data, index * result.pixels());
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {
namespace {

HWY_EXPORT(pool_planes);
HWY_EXPORT(scatter_planes);

void for_some_planes(const Threads& threads, size_t planes, size_t pixels, const auto& work) {
  const size_t run = divide_up(size_t{1} << 16, pixels);
  for_each_task(threads, divide_up(planes, run),
                [&](size_t task) { work(task * run, std::min((task + 1) * run, planes)); });
}

}  // namespace

void max_pool(const MaxPool& pool, const Images& input, const WrittenImages& output,
              std::uint8_t* taps, const Threads& threads) {
  for_some_planes(threads, input.count * input.channels, input.pixels(),
                  [&](size_t first, size_t end) {
                    HWY_DYNAMIC_DISPATCH(pool_planes)(pool, input, output, taps, first, end);
                  });
}

void max_pool_backward(const MaxPool& pool, const Images& gradient, const std::uint8_t* taps,
                       const WrittenImages& result, const Threads& threads) {
  for_some_planes(threads, result.count * result.channels, result.pixels(),
                  [&](size_t first, size_t end) {
                    HWY_DYNAMIC_DISPATCH(scatter_planes)(pool, gradient, taps, result, first, end);
                  });
}

}  // namespace mezzo::kernels
#endif
