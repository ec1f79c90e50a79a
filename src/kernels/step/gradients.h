#pragma once

#include <cmath>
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

// What the gradients are multiplied by so that their norm is at most `max_norm`, as in torch's
// `clip_grad_norm_`. It is negative if one of them has overflowed.
constexpr double clip_factor(double sum_of_squares, double max_norm) {
  if (!(sum_of_squares >= 0 && sum_of_squares < INFINITY)) return -1;  // NOLINT: also for NaN.
  const double factor = max_norm / (std::sqrt(sum_of_squares) + 1e-6);
  return factor < 1 ? factor : 1;
}

// Works out `clip_factor` where the sum lies, so that the host need not wait for it.
struct Clip {
  const double* sum_of_squares = nullptr;
  double max_norm = INFINITY;
  float* factor = nullptr;

  constexpr void run() const {
    *factor = static_cast<float>(clip_factor(*sum_of_squares, max_norm));
  }
};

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
struct Accumulation {
  Span sum;
  void* carry = nullptr;
  const void* addend = nullptr;  // In the format of `sum`.
  bool has_carry = true;         // If not, `carry` is only written.
};

void accumulate_gradient(const Accumulation& job, const Threads& threads);

}  // namespace mezzo::kernels
