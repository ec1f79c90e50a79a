#pragma once

// Shows the ops that the policy decides to whoever compares two runs of a model.
//
// Note [Comparable draws]
// While a thread is observed, a seed gives it the same random numbers in any type: draws and
// dropout run in fp32, on PyTorch's kernels, and their results are rounded.

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace mezzo {

// Of the tensors, it is shown those in fp32 or 16 bits. The ops that it calls itself are not cast.
// `scope` is the module's path, and `low` tells whether the inputs are about to be rounded. What it
// returns is called with the results.
using Observer = std::function<std::function<void(std::vector<at::Tensor>)>(
    const std::string& op, const std::string& scope, bool low, std::vector<at::Tensor> inputs)>;

// This thread's. Empty if there is none.
Observer& observer();

}  // namespace mezzo
