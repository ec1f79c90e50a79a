#pragma once

// An update as a kernel takes it: its arrays, and the part of its rule that is the same for all
// elements, worked out in double precision.

#include "kernels/step/codes.h"
#include "kernels/step/update.h"

namespace mezzo::kernels {

struct Operands {
  Weights weights;
  const void* gradient = nullptr;
  std::array<void*, kMostMoments> moments = {};
  std::array<float*, kMostCodedMoments> scales = {};  // Null for a moment that is not used.
  const float* clip = nullptr;
  std::uint32_t noise_key = 0;
  Dtype gradient_type = Dtype::fp32;
  StateDtype moment_type = StateDtype::fp32;

  [[nodiscard]] constexpr Codes codes(std::size_t moment) const {
    return {.bytes = static_cast<std::uint8_t*>(moments[moment]), .scales = scales[moment]};
  }
};

inline Operands operands_of(const Update& update) {
  Operands operands = {.weights = update.weights,
                       .gradient = update.gradient.values.data,
                       .moments = update.moments,
                       .clip = update.clip,
                       .noise_key = update.noise_key,
                       .gradient_type = update.gradient.values.dtype,
                       .moment_type = update.moment_type};
  const MomentList moments = moments_of(update.rule);
  for (std::size_t i = 0; i < kMostCodedMoments; ++i) {
    operands.scales[i] = moments[i].is_used ? update.scales[i] : nullptr;
  }
  return operands;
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
