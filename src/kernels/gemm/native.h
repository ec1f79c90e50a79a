#pragma once

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// Whether the CPU has bf16 instructions, and the product's operands are in bf16 or may be rounded.
bool suits_tiles(const Gemm& gemm);

// `multiply` for such a product.
void multiply_in_tiles(const Gemm& gemm, const Threads& threads);

}  // namespace mezzo::kernels
