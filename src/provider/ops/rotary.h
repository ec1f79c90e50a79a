#pragma once

#include "provider/ops/op.h"

namespace mezzo::provider {

// [batch, length, heads * width] as [batch, heads, length, width]. One with 4 axes stays as it is.
Tensor split_heads(Tensor x, std::int64_t heads);
Tensor join_heads(Planner& planner, Tensor x);

// Rotary embedding of [batch, heads, length, width]. The cosines and sines are [batch or 1, length,
// half of the width that turns].
Tensor rotated(Call& call, const Tensor& x, const Tensor& cosines, const Tensor& sines,
               bool is_interleaved);

// The rows from `first` on of a table of cosines or sines, as [1, length, half].
Tensor rows_from(const Tensor& table, std::int64_t first, std::size_t length);

}  // namespace mezzo::provider
