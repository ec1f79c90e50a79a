#pragma once

// An update as a kernel takes it: its arrays, and the part of its rule that is the same for all
// elements, worked out in double precision.

#include "kernels/step/update.h"

namespace mezzo::kernels {

struct Operands {
  Weights weights;
  const void* gradient = nullptr;
  std::array<void*, kMostMoments> moments = {};
  const float* clip = nullptr;
  std::uint32_t noise_key = 0;
  Dtype gradient_type = Dtype::fp32;
};

inline Operands operands_of(const Update& update) {
  return {.weights = update.weights,
          .gradient = update.gradient.values.data,
          .moments = update.moments,
          .clip = update.clip,
          .noise_key = update.noise_key,
          .gradient_type = update.gradient.values.dtype};
}

template <class Rule>
Rule::Coefficients coefficients_of(const Rule& rule, const Update& update) {
  const double gradient_scale = update.gradient.multiplier * (rule.maximize ? -1 : 1);
  return rule.coefficients(static_cast<float>(gradient_scale), update.step);
}

// Returns whether the update takes place.
template <class Coefficients>
constexpr bool apply_clip(const Operands& operands, Coefficients& coefficients) {
  if (operands.clip == nullptr) return true;
  const float clip = *operands.clip;
  coefficients.gradient_scale *= clip;
  return clip >= 0;
}

}  // namespace mezzo::kernels
