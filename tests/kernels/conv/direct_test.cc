#include "kernels/conv/direct.h"

#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Direct);

// Small whole numbers, whose sums are exact in fp32, and the sums that the definition gives.
struct Operand {
  Operand(const Images& shape, std::mt19937& random)
      : shape(shape),
        sums(shape.count * shape.channels * shape.pixels()),
        results(sums.size(), 0x7FC0) {
    static const std::array kCodes = {encode(-1, Dtype::bf16), encode(0, Dtype::bf16),
                                      encode(1, Dtype::bf16), encode(2, Dtype::bf16)};
    for (size_t i = 0; i < sums.size(); ++i) {
      numbers.push_back(static_cast<int>(random() % 4) - 1);
      halves.push_back(kCodes[numbers.back() + 1]);
    }
    this->shape.data = halves.data();
    this->shape.dtype = Dtype::bf16;
  }

  WrittenImages written() {
    return {.data = results.data(),
            .dtype = Dtype::bf16,
            .count = shape.count,
            .channels = shape.channels,
            .height = shape.height,
            .width = shape.width};
  }

  [[nodiscard]] bool is_right() const {
    return std::ranges::equal(results, sums, [](std::uint16_t result, int sum) {
      return decode(result, Dtype::bf16) == decode(encode(sum, Dtype::bf16), Dtype::bf16);
    });
  }

  Images shape;
  std::vector<int> numbers;
  Halves halves;
  std::vector<int> sums;
  Halves results;
};

void add_by_definition(const Filters& filters, Operand& input, Operand& weights, Operand& output) {
  const Images& in = input.shape;
  const Images& out = output.shape;
  for (size_t o = 0; o < output.sums.size(); ++o) {
    const size_t plane = o / out.pixels();
    for (size_t tap = 0; tap < filters.taps(); ++tap) {
      const auto place = [](const Slide& slide, size_t index, size_t own_tap) {
        return (index * slide.stride) + (own_tap * slide.dilation) - slide.padding;
      };
      const size_t y = place(filters.down, o % out.pixels() / out.width, tap / filters.across.taps);
      const size_t x = place(filters.across, o % out.width, tap % filters.across.taps);
      for (size_t c = 0; y < in.height && x < in.width && c < in.channels; ++c) {
        const size_t i = in.offset(plane / out.channels, c, (y * in.width) + x);
        const size_t w = weights.shape.offset(plane % out.channels, c, tap);
        output.sums[o] += input.numbers[i] * weights.numbers[w];
        input.sums[i] += output.numbers[o] * weights.numbers[w];
        weights.sums[w] += input.numbers[i] * output.numbers[o];
      }
    }
  }
}

TEST_P(Direct, AllThreePassesGiveTheRoundedSumsOfTheDefinition) {
  std::mt19937 random(3);
  const auto up_to = [&](size_t most) { return 1 + (random() % most); };
  for (int trial = 0; trial < 30; ++trial) {
    // Many pixels, for several bands, or many channels, for several slices and blocks.
    const size_t side = trial % 3 == 0 ? 70 : 5;
    const auto slide = [&] {
      return Slide{
          .taps = up_to(4), .stride = up_to(3), .padding = up_to(4) - 1, .dilation = up_to(2)};
    };
    Filters filters = {.down = slide(), .across = slide()};
    const auto sizes = [&](const Slide& s) {
      const size_t span = ((s.taps - 1) * s.dilation) + 1;
      const size_t inputs = std::max(up_to(side) + (2 * s.padding), span) - (2 * s.padding);
      return std::pair(inputs, ((inputs + (2 * s.padding) - span) / s.stride) + 1);
    };
    const auto [height, rows] = sizes(filters.down);
    const auto [width, columns] = sizes(filters.across);
    Operand input({.count = up_to(4),
                   .channels = up_to(trial % 3 == 1 ? 150 : 4),
                   .height = height,
                   .width = width},
                  random);
    Operand output({.count = input.shape.count,
                    .channels = up_to(trial % 3 == 2 ? 300 : 7),
                    .height = rows,
                    .width = columns},
                   random);
    Operand weights({.count = output.shape.channels,
                     .channels = input.shape.channels,
                     .height = 1,
                     .width = filters.taps()},
                    random);
    filters.weights = reading(weights.halves, Dtype::bf16);
    const Threads threads = real_threads(up_to(3));
    convolve(filters, input.shape, nullptr, output.written(), threads);
    convolve_transposed(filters, output.shape, nullptr, input.written(), threads);
    filter_gradient(filters, input.shape, output.shape, weights.results.data(), threads);
    add_by_definition(filters, input, weights, output);
    ASSERT_TRUE(output.is_right()) << trial;
    ASSERT_TRUE(input.is_right()) << trial;
    ASSERT_TRUE(weights.is_right()) << trial;
  }
}

}  // namespace
}  // namespace mezzo::kernels
