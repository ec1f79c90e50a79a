#pragma once

#include "torch/cast/call.h"
#include "torch/cast/region.h"

namespace mezzo {

// Casts the call's arguments as the region's policy says, and runs it. Returns false, with the
// call untouched, for an op that the policy does not know, or that is none of the region's
// business.
bool run_by_policy(Call& call, const Region& region);

}  // namespace mezzo
