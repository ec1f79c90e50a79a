#pragma once

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// Whether packing `right` would cost more than multiplying by it, as in decoding token by token.
bool suits_gemv(const Gemm& gemm);

// `multiply` for such a product. It reads `right` once, where it lies.
void gemv(const Gemm& gemm, const Threads& threads);

}  // namespace mezzo::kernels
