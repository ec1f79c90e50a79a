#pragma once

#include "provider/program/planner.h"

namespace mezzo::provider {

// As numpy's. `weight` is `right` packed, if that is a constant. Throws InputError.
Tensor matmul(Planner& planner, Tensor left, Tensor right, Tensor weight = {});

}  // namespace mezzo::provider
