#pragma once

// Few sparse layouts have 16-bit kernels for a product, and those that do sum in 16 bits. So such a
// product runs in fp32 on every device, whichever route its op has.

#include <ATen/core/Tensor.h>

namespace mezzo {

class Call;

bool has_sparse_layout(const at::Tensor& tensor);

bool is_sparse_product(const Call& call);

void run_sparse_product(Call& call);

// For `coalesce` and `to_dense`, which add up the entries that have the same place.
void run_sparse_sum(Call& call);

}  // namespace mezzo
