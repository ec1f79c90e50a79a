#pragma once

// Note [Shared casts]
// A tensor that several products read, such as a weight at O1 or the input of attention's three
// projections, should be saved for backward once. But no counter sees every write to a tensor, so
// nothing says when a cached copy has gone stale. An earlier copy is therefore used again only if
// it is still alive for a backward pass and still equals the rounded tensor. Each use gets its own
// autograd node, so that the uses are summed in fp32.

#include <ATen/core/Tensor.h>

namespace mezzo {

// `tensor.to(type)`.
at::Tensor shared_cast(const at::Tensor& tensor, at::ScalarType type);

// Drops this thread's notes of earlier copies.
void forget_shared_casts();

}  // namespace mezzo
