#include "kernels/gemm/tile.h"

#include "kernels/gemm/tile_kernels.h"
#include "kernels/instructions.h"

namespace mezzo::kernels {

std::size_t tile_rows() { return bf16_instructions() == Bf16Instructions::amx ? 32 : 24; }

void multiply(const Tile& tile) {
  if (tile.rows.empty()) return;
#ifdef __x86_64__
  // Below these, AMX's tiles would be mostly padding.
  const bool fills_tiles = tile.rows.size() > 4 && tile.depth() >= 16;
  const Bf16Instructions instructions = bf16_instructions();
  if (instructions == Bf16Instructions::amx && fills_tiles) {
    multiply_with_amx(tile);
    return;
  }
  if (instructions != Bf16Instructions::none) {
    multiply_with_avx512(tile);
    return;
  }
#endif
  multiply_widening(tile);
}

}  // namespace mezzo::kernels
