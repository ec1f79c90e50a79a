// A task takes one channel of all the images, which then stays in the cache between its passes.

#include "kernels/nn/batch_norm.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/batch_norm.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// Calls `body(at)` for each vector of the channel.
HWY_INLINE void over_channel(const Images& images, size_t channel, const auto& body) {
  for (size_t image = 0; image < images.count; ++image) {
    const size_t first = images.offset(image, channel, 0);
    for_each_vector(first, first + images.pixels(), body);
  }
}

HWY_INLINE float channel_sum(const Images& images, size_t channel, const auto& term) {
  double sum = 0;
  for (size_t image = 0; image < images.count; ++image) {
    const size_t first = images.offset(image, channel, 0);
    sum += sum_over(images.pixels(), [&](auto at) HWY_ATTR {
      at.index += first;
      return term(at);
    });
  }
  return static_cast<float>(sum);
}

float size_of_channel(const Images& images) {
  return static_cast<float>(images.count * images.pixels());
}

float inverse_deviation(const BatchNorm& norm, ChannelMoments moments) {
  return 1 / std::sqrt(moments.variance + norm.epsilon);
}

float gain(const BatchNorm& norm, size_t channel, ChannelMoments moments) {
  return inverse_deviation(norm, moments) * (norm.weight == nullptr ? 1 : norm.weight[channel]);
}

void normalize_channel(const BatchNorm norm, size_t channel, ChannelMoments& moments,
                       void* output) {
  const Images& images = norm.input;
  with_format(images.dtype, [&]<class Format>(Format) HWY_ATTR {
    const auto value = [data = images.data](auto at) HWY_ATTR { return Format::load(data, at); };
    if (norm.trains) moments.mean = channel_sum(images, channel, value) / size_of_channel(images);
    const Floats mean = splat(moments.mean);
    const auto centered = [=](auto at) HWY_ATTR { return hn::Sub(value(at), mean); };
    const auto square = [=](auto at) HWY_ATTR { return hn::Mul(centered(at), centered(at)); };
    if (norm.trains) {
      moments.variance = channel_sum(images, channel, square) / size_of_channel(images);
    }
    const Floats factor = splat(gain(norm, channel, moments));
    const Floats bias = splat(norm.bias == nullptr ? 0 : norm.bias[channel]);
    over_channel(images, channel, [=](auto at) HWY_ATTR {
      Format::store(hn::MulAdd(centered(at), factor, bias), output, at);
    });
  });
}

void differentiate_channel(const BatchNorm norm, size_t channel, const ChannelMoments moments,
                           const void* gradient, const NormGradients results) {
  const Images& images = norm.input;
  with_format(images.dtype, [&]<class Format>(Format) HWY_ATTR {
    const Floats mean = splat(moments.mean);
    const Floats scale = splat(inverse_deviation(norm, moments));
    const auto slope = [=](auto at) HWY_ATTR { return Format::load(gradient, at); };
    const auto normalized = [=, data = images.data](auto at) HWY_ATTR {
      return hn::Mul(hn::Sub(Format::load(data, at), mean), scale);
    };
    results.weight[channel] = channel_sum(
        images, channel, [=](auto at) HWY_ATTR { return hn::Mul(slope(at), normalized(at)); });
    results.bias[channel] = channel_sum(images, channel, slope);
    const Floats factor = splat(gain(norm, channel, moments));
    const Floats common = splat(results.bias[channel] / size_of_channel(images));
    const Floats along = splat(results.weight[channel] / size_of_channel(images));
    over_channel(images, channel, [=, trains = norm.trains](auto at) HWY_ATTR {
      const Floats rest =
          trains ? hn::NegMulAdd(normalized(at), along, hn::Sub(slope(at), common)) : slope(at);
      Format::store(hn::Mul(rest, factor), results.input, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(normalize_channel);
HWY_EXPORT(differentiate_channel);

void normalize(const BatchNorm& norm, ChannelMoments* moments, void* output,
               const Threads& threads) {
  const Images& images = norm.input;
  for_each_row(threads, images.channels, images.count * images.pixels(), [&](size_t channel) {
    HWY_DYNAMIC_DISPATCH(normalize_channel)(norm, channel, moments[channel], output);
  });
}

void normalize_backward(const BatchNorm& norm, const ChannelMoments* moments, const void* gradient,
                        const NormGradients& results, const Threads& threads) {
  const Images& images = norm.input;
  for_each_row(threads, images.channels, images.count * images.pixels(), [&](size_t channel) {
    HWY_DYNAMIC_DISPATCH(differentiate_channel)(norm, channel, moments[channel], gradient, results);
  });
}

}  // namespace mezzo::kernels
#endif
