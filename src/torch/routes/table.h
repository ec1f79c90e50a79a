#pragma once

// Which op takes which route.

#include "torch/cast/call.h"

namespace mezzo {

// `facts` need not have its roles yet.
Routes routes_of(const c10::OperatorHandle& op, const OpFacts& facts);

// Runs a call whose data has `type`, on its route if it needs one.
void run_on_route(Call& call, at::ScalarType type);

}  // namespace mezzo
