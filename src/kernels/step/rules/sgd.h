// SGD, with momentum or without. See Note [What an update rule is].

#ifndef MEZZO_KERNELS_RULES_SGD_H
#define MEZZO_KERNELS_RULES_SGD_H

#include "kernels/step/rules/rule.h"

namespace mezzo::kernels {

struct Sgd {
  static constexpr const char* kName = "SGD";
  static constexpr bool kCountsSteps = false;

  double lr = 0;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  void read_options(const auto& read) {
    read("lr", lr);
    read("momentum", momentum);
    read("dampening", dampening);
    read("weight_decay", weight_decay);
    read("nesterov", nesterov);
    read("maximize", maximize);
  }

  [[nodiscard]] constexpr MomentList moments() const {
    return {{{.name = "momentum_buffer", .is_used = momentum != 0}}};
  }

  struct Coefficients {
    float gradient_scale;
    float weight_decay;
    float momentum;
    float gradient_share;
    float lr;
    bool nesterov;
  };

  [[nodiscard]] Coefficients coefficients(float gradient_scale, std::int64_t step) const {
    return {.gradient_scale = gradient_scale,
            .weight_decay = static_cast<float>(weight_decay),
            .momentum = static_cast<float>(momentum),
            .gradient_share = static_cast<float>(step == 1 ? 1 : 1 - dampening),
            .lr = static_cast<float>(lr),
            .nesterov = nesterov};
  }

  static std::array<Sgd, 2> examples() {
    return {{{.lr = 0.1, .maximize = true},
             {.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true}}};
  }
};

}  // namespace mezzo::kernels

#endif

#ifdef MEZZO_RULE_ARITHMETIC
namespace mezzo::kernels::HWY_NAMESPACE {

HWY_INLINE Floats apply_rule(const Sgd::Coefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  Floats direction = true_gradient(c, weight, gradient);
  if (c.momentum != 0) {
    const Floats velocity = hn::MulAdd(direction, splat(c.gradient_share),
                                       hn::Mul(moments.template load<0>(), splat(c.momentum)));
    moments.template store<0>(velocity);
    direction = c.nesterov ? hn::MulAdd(velocity, splat(c.momentum), direction) : velocity;
  }
  return hn::NegMulAdd(direction, splat(c.lr), weight);
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
#endif
