#pragma once

// Note [Copies of weights]
// At O1 a weight that is used a thousand times should be saved for backward once. But no counter
// sees every write to a weight, so nothing says when a cached copy has gone stale. An earlier copy
// is therefore used again only if it is still alive for a backward pass and still equals the
// rounded weight. Each use gets its own autograd node, so that the uses are summed in fp32.

#include <ATen/core/Tensor.h>

namespace mezzo {

// `tensor.to(type)`.
at::Tensor cast_weight(const at::Tensor& tensor, at::ScalarType type);

// Drops this thread's notes of earlier copies.
void forget_weight_copies();

}  // namespace mezzo
