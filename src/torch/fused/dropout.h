#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/nn/dropout.h"

namespace mezzo {

// Whether mezzo draws the mask for so many elements. A small one is left to PyTorch, which is quick
// enough there.
bool draws_own_mask(double probability, int64_t elements);

// Takes the key from torch's default generator, so seeds and checkpointing repeat it.
kernels::Dropout draw_dropout(double probability);

// Differentiable to any order. Elements are numbered as they would lie in memory with `strides`.
at::Tensor dropped(const at::Tensor& tensor, const kernels::Dropout& dropout,
                   at::IntArrayRef strides);

}  // namespace mezzo
