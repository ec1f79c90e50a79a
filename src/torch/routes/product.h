#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/gemm/gemm.h"

namespace mezzo {

// Of a matrix, or a batch of them, on the host.
kernels::Matrices matrices_of(const at::Tensor& tensor);

// alpha * left x right + beta * addend for two matrices or two equal batches of them, in any mix
// of fp32, fp16 and bf16. Computed in fp32, rounded once to `type`, and differentiable to any
// order.
at::Tensor widened_product(const at::Tensor& left, const at::Tensor& right, at::ScalarType type,
                           double alpha = 1, const std::optional<at::Tensor>& addend = {},
                           double beta = 1);

// result = left x right + addend, for plain matrices on any device, and unseen by autograd.
// `result` is dense, has the operands' type or fp32, and may be the addend.
void write_product(at::Tensor result, const at::Tensor& left, const at::Tensor& right,
                   const std::optional<at::Tensor>& addend);

}  // namespace mezzo
