#pragma once

#include "kernels/nn/reductions.h"
#include "provider/program/planner.h"

namespace mezzo::provider {

// For each axis, whether it is reduced.
using Axes = Few<bool, 8>;

// Those from `first` on.
Axes trailing_axes(std::size_t rank, std::size_t first);

// How many elements each result comes from.
std::size_t count_along(const Shape& shape, const Axes& axes);

// Both are in fp32 and keep the axes. `centers` is such a result of the same tensor.
Tensor reduced(Planner& planner, Tensor x, const Axes& axes, kernels::Reduction reduction,
               const Tensor& centers = {});
Tensor mean_of(Planner& planner, Tensor x, const Axes& axes);

}  // namespace mezzo::provider
