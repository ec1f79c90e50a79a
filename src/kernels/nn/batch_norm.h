#pragma once

#include "kernels/conv/images.h"
#include "kernels/nn/norm.h"
#include "kernels/spans.h"

namespace mezzo::kernels {

struct ChannelMoments {
  float mean;
  float variance;  // Biased.
};

// A batch norm of images that have their channels first.
struct BatchNorm {
  Images input;
  const float* weight = nullptr;  // Either may be null.
  const float* bias = nullptr;
  float epsilon = 0;
  bool trains = true;  // The moments are those of the input.
};

// Writes the `moments` if it trains, and otherwise reads them. `output` is like the input.
void normalize(const BatchNorm& norm, ChannelMoments* moments, void* output,
               const Threads& threads);

// `gradient` and `results.input` are like the input.
void normalize_backward(const BatchNorm& norm, const ChannelMoments* moments, const void* gradient,
                        const NormGradients& results, const Threads& threads);

}  // namespace mezzo::kernels
