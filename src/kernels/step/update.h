#pragma once

// The second pass of a step: unscale, clip, move the moments and the master, write the weight.

#include <array>
#include <cstdint>
#include <span>

#include "kernels/step/gradients.h"
#include "kernels/step/rules/all.h"
#include "kernels/step/weights.h"

namespace mezzo::kernels {

// Moments are bf16, rounded at random, beside 16-bit weights without a master, and else fp32.
constexpr Dtype moment_type(Dtype weights, bool has_master) {
  return weights == Dtype::fp32 || has_master ? Dtype::fp32 : Dtype::bf16;
}

struct Update {
  UpdateRule rule;
  Weights weights;
  ScaledGradient gradient;  // In fp32 or in the weights' format.
  std::array<void*, kMostMoments> moments = {};
  std::int64_t step = 1;  // 1 for the first update of these moments.
  std::uint32_t noise_key = 0;
  // If given, a `clip_factor` in the device's memory. One that is not 0 or more skips the update.
  const float* clip = nullptr;
};

void apply_updates(std::span<const Update> updates, const Threads& threads);

}  // namespace mezzo::kernels
