#include "kernels/gemm/packed.h"

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Packed);

TEST_P(Packed, PairsOfRowsLieSideBySideRoundedAndPaddedWithZeros) {
  constexpr size_t kDepth = 3;
  constexpr size_t kColumns = 66;
  std::vector<float> values(kDepth * kColumns);
  for (size_t i = 0; i < values.size(); ++i) values[i] = 1.001F * static_cast<float>(i + 200);
  Halves expected(size_t{32} * (64 + 16));
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t k = i / kColumns;
    const size_t column = i % kColumns;
    const size_t width = column < 64 ? 64 : 16;
    expected[(column / 64 * 32 * 64) + (k / 2 * 2 * width) + (column % 64 * 2) + (k % 2)] =
        encode(values[i], Dtype::bf16);
  }
  Halves packed(expected.size(), 0x7FFF);
  pack({.data = values.data(), .row_stride = kColumns, .column_stride = 1}, kDepth, kColumns,
       packed.data());
  EXPECT_EQ(packed, expected);
}

}  // namespace
}  // namespace mezzo::kernels
