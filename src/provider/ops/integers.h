#pragma once

// Integers are shapes and indices. They are computed while planning, or come as inputs, so their
// numbers can always be read.

#include <array>

#include "provider/program/fusion.h"

namespace mezzo::provider {

Integers integers_of(Planner& planner, const Tensor& tensor);

// In int64.
Tensor integer_tensor(const Shape& shape, const Integers& values);
Tensor apply_to_integers(Planner& planner, kernels::Operation operation,
                         const std::array<Argument, 3>& arguments);

// Between any two types. See `retyped` for `rounds`.
Tensor converted(Planner& planner, Tensor tensor, Element type, bool rounds = false);

// first, first + 1 and so on, in fp32.
Tensor positions(std::int64_t first, std::size_t count);

}  // namespace mezzo::provider
