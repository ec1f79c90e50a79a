#pragma once

// Note [Averages that autograd records]
// A layer's arithmetic on its weights reads their 16 bits. But a pass may also compute the next
// value of a moving average, as a codebook does, and forget `no_grad`. Each way to write that has
// an op that layers have no use for: a weight times a number just below 1, or a weight that is
// interpolated with, or subtracted from, a tensor of its own shape. Such an op is an edit, and so
// are the sums that finish it. See Note [Edits of weights].

#include "torch/cast/call.h"
#include "torch/cast/region.h"

namespace mezzo {

// Returns whether the call is a part of such an average, and has run.
bool run_as_average(Call& call, const Region& region);

}  // namespace mezzo
