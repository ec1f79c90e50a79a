#pragma once

// The second pass of a step: unscale, clip, move the moments and the master, write the weight.

#include <array>
#include <cstdint>
#include <span>

#include "kernels/step/gradients.h"
#include "kernels/step/rules/all.h"
#include "kernels/step/weights.h"

namespace mezzo::kernels {

struct Update {
  UpdateRule rule;
  Weights weights;
  ScaledGradient gradient;  // In fp32 or in the weights' format.
  std::array<void*, kMostMoments> moments = {};
  StateDtype moment_type = StateDtype::fp32;          // One that the rule bears.
  std::array<float*, kMostCodedMoments> scales = {};  // See Note [Moments in 8 bits].
  std::int64_t step = 1;                              // 1 for the first update of these moments.
  std::uint32_t noise_key = 0;
  // If given, a `clip_factor` in the device's memory. One that is not 0 or more skips the update.
  const float* clip = nullptr;
};

void apply_updates(std::span<const Update> updates, const Threads& threads);

}  // namespace mezzo::kernels
