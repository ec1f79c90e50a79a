#pragma once

#include <span>

#include "kernels/spans.h"

namespace mezzo::kernels {

// The true gradient is `values` times `multiplier`.
struct ScaledGradient {
  ConstSpan values;
  double multiplier = 1;
};

// Gradients are read twice per step: here, for overflow and norm, and again in the update.
// Returns the sum of their squares, which is finite exactly if every gradient is.
double scan_gradients(std::span<const ScaledGradient> gradients, const Threads& threads);

// `result` has the gradient's size. It is the same memory, or other memory in fp32.
struct Unscaling {
  ScaledGradient gradient;
  Span result;
};

// Writes the true gradients, for those who want to see them. A step needs no such pass.
void unscale_gradients(std::span<const Unscaling> jobs, const Threads& threads);

// Note [Summing gradients in 16 bits]
// A bf16 sum of ones stops at 256. So what each rounding drops is kept in `carry`, one bf16 per
// element, and joins the next addition. `sum` is then the exact total rounded once, up to an error
// that is 256 times smaller. A carry too large to be the rounding error of `sum` is ignored, so
// that a sum which was zeroed or clipped from outside wins over it.
void accumulate_gradient(Span sum, void* carry, ConstSpan addend, const Threads& threads);

}  // namespace mezzo::kernels
