#pragma once

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// Whether packing `right` would cost more than multiplying by it, as in decoding token by token.
bool has_few_rows(const Gemm& gemm);

// `multiply` for such a product. It reads `right` once, where it lies.
void multiply_few_rows(const Gemm& gemm, const Threads& threads);

}  // namespace mezzo::kernels
