#ifdef __x86_64__

#include "kernels/gemm/tile_amx.h"

#include <array>
#include <bit>
#include <vector>

#include "kernels/gemm/tile_kernels.h"

namespace mezzo::kernels {
namespace {

using std::size_t;

// In assembly, since the intrinsics are macros that take no template argument for a tile.
class Hardware {
 public:
  // Other code in the thread may have shaped the tiles differently.
  Hardware() {
    struct alignas(64) Configuration {
      std::array<std::uint8_t, 16> palette = {1};
      std::array<std::uint16_t, 16> bytes = {64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration) : "memory");
  }
  Hardware(const Hardware&) = delete;
  Hardware& operator=(const Hardware&) = delete;
  ~Hardware() { asm volatile("tilerelease"); }

  static void clear_sums() {
    asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" : :);
  }
  template <int kTile>
  static void load(const void* from, size_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void store(void* to, size_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch), "i"(kTile) : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace

void multiply_with_amx(const Tile& tile) {
  Hardware unit;
  amx::multiply(unit, tile);
}

bool amx_multiplies_rightly() {
  constexpr size_t kSize = 96;
  std::vector<std::uint16_t> digits(packed_size(kSize, kSize));
  for (size_t i = 0; i < digits.size(); ++i) {
    digits[i] = std::bit_cast<std::uint32_t>(static_cast<float>(i * i % 11)) >> 16;
  }
  std::array<size_t, 40> rows = {};
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = i * kSize;
  const size_t count = rows.size() * pitch_of_sums(kSize);
  Scratch scratch;
  float* sums = scratch.floats(2 * count);
  Tile tile = {.left = digits.data(),
               .rows = rows,
               .runs = std::span(rows).first(1),
               .run_length = kSize,
               .right = digits.data(),
               .columns = kSize,
               .sums = sums,
               .pitch = pitch_of_sums(kSize)};
  multiply_with_avx512(tile);
  tile.sums += count;
  multiply_with_amx(tile);
  return std::equal(sums, tile.sums, tile.sums);
}

}  // namespace mezzo::kernels

#endif
