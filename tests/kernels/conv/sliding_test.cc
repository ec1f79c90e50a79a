#include "kernels/conv/sliding.h"

#include <random>

#include "../oracle.h"
#include "../targets.h"
#include "kernels/gemm/packed.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Sliding);

float folded(const Slider& slider, const std::vector<float>& image, size_t pixel, size_t channel) {
  float total = slider.folding == Folding::max ? -kInfinity : 0;
  for (const WindowLine& line : slider.lines) {
    for (std::int64_t tap = 0; tap < slider.taps; ++tap) {
      const std::int64_t x = slider.start + (static_cast<std::int64_t>(pixel) * slider.stride) +
                             (tap * slider.dilation);
      if (x < 0 || x >= slider.width) continue;
      const float number = image[line.input + (x * slider.pixel_stride) + channel];
      const float weight = slider.folding == Folding::sum
                               ? 1
                               : slider.weights[line.weights + (tap * slider.tap_stride) + channel];
      total = slider.folding == Folding::max ? std::max(total, number) : total + (number * weight);
    }
  }
  return total;
}

TEST_P(Sliding, WindowsOfSmallWholeNumbersFoldExactlyAlsoAtTheEdges) {
  std::mt19937 random(6);
  const auto up_to = [&](size_t most) { return static_cast<std::int64_t>(1 + (random() % most)); };
  for (int trial = 0; trial < 300; ++trial) {
    const size_t channels = up_to(40);
    Slider slider = {.folding = static_cast<Folding>(trial % 4 % 3),
                     .pixel_stride = channels + 1,
                     .width = up_to(40),
                     .start = 1 - up_to(4),
                     .taps = up_to(7),
                     .stride = up_to(2),
                     .dilation = (up_to(4) + 2) / 3,
                     .tap_stride = channels,
                     .pixels = static_cast<size_t>(up_to(20)),
                     .channels = channels,
                     .pitch = round_up(channels, 16)};
    std::vector<float> image(2 * slider.width * slider.pixel_stride);
    std::vector<float> weights(2 * slider.taps * channels);
    Halves halves;
    for (float& number : image)
      halves.push_back(encode(number = static_cast<float>(up_to(9) - 5), Dtype::bf16));
    for (float& number : weights) number = static_cast<float>(up_to(9) - 5);
    const std::array<WindowLine, 2> lines = {
        {{}, {.input = image.size() / 2, .weights = weights.size() / 2}}};
    std::vector<float> results(round_up(slider.pixels, 8) * slider.pitch);
    slider.input = halves.data();
    if (trial % 5 == 0) slider.input = image.data(), slider.dtype = Dtype::fp32;
    slider.lines = lines;
    slider.weights = weights.data();
    slider.to = results.data();
    slide(slider);
    for (size_t i = 0; i < slider.pixels * channels; ++i) {
      ASSERT_EQ(results[(i / channels * slider.pitch) + (i % channels)],
                folded(slider, image, i / channels, i % channels))
          << trial;
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels
