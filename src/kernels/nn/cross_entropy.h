#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/spans.h"

namespace mezzo::kernels {

// Dense rows of logits, and the class of each. A row whose target is `ignored` has a loss and a
// gradient of zero; any other target must be one of the classes.
struct CrossEntropy {
  ConstSpan logits;
  std::span<const std::int64_t> targets;
  std::size_t classes = 0;
  std::int64_t ignored = -100;
  float smoothing = 0;
};

// A row's probabilities are exp(logit - largest - log_sum).
struct Normalizer {
  float largest;
  float log_sum;
};

// Writes one loss and one normalizer for each row.
void cross_entropy(const CrossEntropy& problem, float* losses, Normalizer* normalizers,
                   const Threads& threads);

void cross_entropy_backward(const CrossEntropy& problem, const Normalizer* normalizers,
                            const float* loss_gradients, Span gradient, const Threads& threads);

// Both in one pass over memory, or without `loss_gradients` only the first. `gradient` may be the
// memory of the logits.
void cross_entropy_with_gradient(const CrossEntropy& problem, float* losses,
                                 const float* loss_gradients, Span gradient,
                                 const Threads& threads);

}  // namespace mezzo::kernels
