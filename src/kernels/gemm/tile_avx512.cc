// A few rows of sums stay in registers for the whole depth, while a panel streams past them.

#ifdef __x86_64__

#include <immintrin.h>

#include <array>
#include <cstring>
#include <utility>

#include "kernels/gemm/tile_kernels.h"

namespace mezzo::kernels {
namespace {

using std::size_t;

constexpr size_t kLanes = 16;
constexpr size_t kLine = 32;  // In elements.

// Some rows times one panel.
struct Pass {
  const Tile* tile;
  const size_t* rows;
  const std::uint16_t* panel;
  const std::uint16_t* ahead;  // To fetch, a line for each pair of the depth.
  float* sums;
  size_t pitch;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array drops the attributes of a vector type.
template <size_t kRows, size_t kVectors>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): so the sums stay in registers.
[[gnu::target("avx512f,avx512bf16")]] void multiply_pass(const Pass& pass) {
  constexpr bool kWaitsForMemory = kRows <= 2;
  const Tile& tile = *pass.tile;
  __m512 sums[kRows * kVectors];
#pragma GCC unroll 24
  for (__m512& sum : sums) sum = _mm512_setzero_ps();
  const auto place = [to = pass.sums, pitch = pass.pitch](size_t i) {
    return to + (i / kVectors * pitch) + (i % kVectors * kLanes);
  };
  if (tile.accumulates) {
#pragma GCC unroll 24
    for (size_t i = 0; i < kRows * kVectors; ++i) sums[i] = _mm512_load_ps(place(i));
  }
  const size_t step = tile.pair_stride;
  const std::uint16_t* rows[kRows];
#pragma GCC unroll 8
  for (size_t i = 0; i < kRows; ++i) rows[i] = tile.left + pass.rows[i];
  const std::uint16_t* panel = pass.panel;
  const std::uint16_t* ahead = pass.ahead;
  for (const size_t run : tile.runs) {
    const size_t end = run + (tile.run_length / 2 * step);
    for (size_t k = run; k != end; k += step, panel += kVectors * kLine, ahead += kLine) {
      if constexpr (!kWaitsForMemory) __builtin_prefetch(ahead, 0, 2);
      __m512i right[kVectors];
#pragma GCC unroll 4
      for (size_t j = 0; j < kVectors; ++j) {
        if constexpr (kWaitsForMemory) __builtin_prefetch(panel + ((64 + j) * kLine));
        right[j] = _mm512_loadu_si512(panel + (j * kLine));
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kRows; ++i) {
        int pair = 0;
        std::memcpy(&pair, rows[i] + k, sizeof(pair));
        const auto left = reinterpret_cast<__m512bh>(_mm512_set1_epi32(pair));
#pragma GCC unroll 4
        for (size_t j = 0; j < kVectors; ++j) {
          __m512& sum = sums[(i * kVectors) + j];
          sum = _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(right[j]), left);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (size_t i = 0; i < kRows * kVectors; ++i) _mm512_store_ps(place(i), sums[i]);
}
// NOLINTEND(modernize-avoid-c-arrays)

template <size_t kVectors>
void multiply_panel(Pass pass) {
  constexpr size_t kMostRows = kVectors == 4 ? 6 : 8;
  static constexpr auto kPasses = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&multiply_pass<kIndex + 1, kVectors>...};
  }(std::make_index_sequence<kMostRows>());
  const Tile& tile = *pass.tile;
  const size_t size = panel_offset(tile.depth(), kVectors * kLanes);
  size_t fetched = tile.fetches_ahead ? 0 : size;
  for (size_t left = tile.rows.size(); left > 0;) {
    // The last two share their rows evenly, since the sums of a single row wait for each other.
    const size_t count =
        left >= 2 * kMostRows ? kMostRows : divide_up(left, divide_up(left, kMostRows));
    pass.ahead = fetched < size ? pass.panel + size + fetched : pass.panel;
    kPasses[count - 1](pass);
    fetched += tile.depth() / 2 * kLine;
    pass.rows += count;
    pass.sums += count * pass.pitch;
    left -= count;
  }
}

}  // namespace

void multiply_with_avx512(const Tile& tile) {
  static constexpr std::array kPanels = {&multiply_panel<1>, &multiply_panel<2>, &multiply_panel<3>,
                                         &multiply_panel<4>};
  for (size_t column = 0; column < tile.columns; column += kPanelColumns) {
    kPanels[(panel_width(tile.columns - column) / kLanes) - 1](
        {.tile = &tile,
         .rows = tile.rows.data(),
         .panel = tile.right + panel_offset(tile.depth(), column),
         .sums = tile.sums + column,
         .pitch = tile.pitch});
  }
}

}  // namespace mezzo::kernels

#endif
