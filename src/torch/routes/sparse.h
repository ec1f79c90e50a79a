#pragma once

// Few sparse layouts have 16-bit kernels for a product, and those that do sum in 16 bits. So such a
// product runs in fp32 on every device, whichever route its op has.

namespace mezzo {

class Call;

bool is_sparse_product(const Call& call);

void run_sparse_product(Call& call);

}  // namespace mezzo
