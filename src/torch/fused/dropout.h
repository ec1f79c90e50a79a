#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/nn/dropout.h"

namespace mezzo {

// Whether mezzo draws the mask for so many elements. A small one is left to PyTorch, which is quick
// enough there.
bool draws_own_mask(double probability, const c10::SymInt& elements);

// What decides a mask. The key is one int64, in a tensor so that a graph can draw it.
struct Draw {
  double probability = 0;
  std::optional<at::Tensor> key;  // None where nothing is dropped.

  [[nodiscard]] kernels::Dropout for_kernel() const;
};

// Takes the key from torch's default generator, so seeds and checkpointing repeat it.
Draw draw_dropout(double probability, const at::Tensor& input);

// Differentiable to any order. Elements are numbered as they would lie in memory with `strides`.
at::Tensor dropped(const at::Tensor& tensor, const Draw& draw, c10::SymIntArrayRef strides);

}  // namespace mezzo
