#include "kernels/convert.h"

#include <numeric>

#include "oracle.h"
#include "targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Convert);

Halves narrowed(const std::vector<float>& values, Dtype dtype) {
  Halves result(values.size());
  convert(reading(values), writing(result, dtype), {});
  return result;
}

TEST_P(Convert, WidensAndNarrowsAll65536ValuesExactly) {
  Halves all(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const Dtype dtype : kNarrowTypes) {
    std::vector<float> wide(all.size());
    convert(reading(all, dtype), writing(wide), {});
    const Halves back = narrowed(wide, dtype);
    for (const unsigned bits : all) {
      if (std::isnan(decode(bits, dtype))) {
        ASSERT_TRUE(std::isnan(wide[bits]) && std::isnan(decode(back[bits], dtype))) << bits;
      } else {
        ASSERT_EQ(wide[bits], decode(bits, dtype)) << bits;
        ASSERT_EQ(back[bits], bits);
      }
    }
  }
}

TEST_P(Convert, RoundsEveryTieToEvenAndItsNeighboursToNearest) {
  for (const Dtype dtype : kNarrowTypes) {
    std::vector<float> values;
    Halves expected;
    for (unsigned below = 0; below < infinity_bits(dtype); ++below) {
      const auto tie =
          static_cast<float>((magnitude(below, dtype) + magnitude(below + 1, dtype)) / 2);
      for (const unsigned sign : {0U, 0x8000U}) {
        const float signed_tie = sign == 0 ? tie : -tie;
        values.insert(values.end(), {std::nextafter(signed_tie, 0.0F), signed_tie,
                                     std::nextafter(signed_tie, signed_tie * kInfinity)});
        for (const unsigned bits : {below, below + (below % 2), below + 1}) {
          expected.push_back(static_cast<std::uint16_t>(sign + bits));
        }
      }
    }
    const Halves actual = narrowed(values, dtype);
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(actual[i], expected[i]) << values[i];
  }
}

TEST_P(Convert, KeepsANanWhateverItsPayload) {
  const std::vector<std::uint32_t> nans = {0x7F80'0001, 0x7FFF'FFFF, 0xFF80'0001, 0xFFFF'FFFF};
  for (const Dtype dtype : kNarrowTypes) {
    Halves result(nans.size());
    convert(reading(nans), writing(result, dtype), {});
    for (const unsigned bits : result) EXPECT_TRUE(std::isnan(decode(bits, dtype))) << bits;
  }
}

TEST_P(Convert, OverflowsToInfinityAndUnderflowsToZero) {
  EXPECT_EQ(narrowed({1e5F, -3e38F, 1e-9F, -1e-40F}, Dtype::fp16),
            (Halves{0x7C00, 0xFC00, 0, 0x8000}));
}

TEST_P(Convert, WritesNothingPastTheEnd) {
  for (size_t size = 0; size < 40; ++size) {
    const std::vector<float> ones(size, 1);
    Halves result(64, 7);
    convert(reading(ones), {.data = result.data(), .size = size, .dtype = Dtype::bf16}, {});
    for (size_t i = 0; i < result.size(); ++i) ASSERT_EQ(result[i], i < size ? 0x3F80 : 7);
  }
}

}  // namespace
}  // namespace mezzo::kernels
