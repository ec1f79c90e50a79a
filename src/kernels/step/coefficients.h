#pragma once

// An update as a kernel takes it: its arrays, and the part of its rule that is the same for all
// elements, worked out in double precision.

#include <cmath>

#include "kernels/step/update.h"

namespace mezzo::kernels {

struct Operands {
  Weights weights;
  const void* gradient = nullptr;
  std::array<void*, 3> moments = {};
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

struct SgdCoefficients {
  float gradient_scale;
  float weight_decay;
  float momentum;
  float gradient_share;
  float lr;
  bool nesterov;
};

struct AdamCoefficients {
  float gradient_scale;
  float weight_decay;
  float weight_kept;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float root_correction;
  float eps;
  float step_size;
  bool amsgrad;
};

inline SgdCoefficients coefficients(const Sgd& rule, const Update& update) {
  return {
      .gradient_scale = static_cast<float>(update.gradient.multiplier * (rule.maximize ? -1 : 1)),
      .weight_decay = static_cast<float>(rule.weight_decay),
      .momentum = static_cast<float>(rule.momentum),
      .gradient_share = static_cast<float>(update.step == 1 ? 1 : 1 - rule.dampening),
      .lr = static_cast<float>(rule.lr),
      .nesterov = rule.nesterov,
  };
}

inline AdamCoefficients coefficients(const Adam& rule, const Update& update) {
  const auto step = static_cast<double>(update.step);
  const bool decoupled = rule.decoupled_weight_decay;
  return {
      .gradient_scale = static_cast<float>(update.gradient.multiplier * (rule.maximize ? -1 : 1)),
      .weight_decay = static_cast<float>(decoupled ? 0 : rule.weight_decay),
      .weight_kept = static_cast<float>(decoupled ? 1 - (rule.lr * rule.weight_decay) : 1),
      .one_minus_beta1 = static_cast<float>(1 - rule.beta1),
      .beta2 = static_cast<float>(rule.beta2),
      .one_minus_beta2 = static_cast<float>(1 - rule.beta2),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(rule.beta2, step))),
      .eps = static_cast<float>(rule.eps),
      .step_size = static_cast<float>(rule.lr / (1 - std::pow(rule.beta1, step))),
      .amsgrad = rule.amsgrad,
  };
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
