#pragma once

// `multiply` for a tile that has rows, with each kind of instructions.

#include "kernels/gemm/tile.h"

namespace mezzo::kernels {

void multiply_widening(const Tile& tile);

#ifdef __x86_64__
void multiply_with_avx512(const Tile& tile);
void multiply_with_amx(const Tile& tile);

// Compares it with AVX512-BF16 on a product that has one right value.
bool amx_multiplies_rightly();
#endif

}  // namespace mezzo::kernels
