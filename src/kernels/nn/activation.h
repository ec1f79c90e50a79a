#pragma once

#include <cstdint>

#include "kernels/spans.h"

namespace mezzo::kernels {

enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

// Writes its value or, given the result's `gradient`, the input's. All have the input's type.
void activate(Activation activation, ConstSpan input, const void* gradient, void* result,
              const Threads& threads);

}  // namespace mezzo::kernels
