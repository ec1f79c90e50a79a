#pragma once

#include "provider/ops/reductions.h"

namespace mezzo::provider {

// In fp32, without scale or bias.
Tensor normalized(Planner& planner, Tensor x, const Axes& axes,
                  kernels::Normalization normalization, float epsilon = 0);

}  // namespace mezzo::provider
