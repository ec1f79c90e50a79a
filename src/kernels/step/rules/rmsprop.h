// RMSprop, centered or not, with momentum or without. See Note [What an update rule is].

#ifndef MEZZO_KERNELS_RULES_RMSPROP_H
#define MEZZO_KERNELS_RULES_RMSPROP_H

#include "kernels/step/rules/rule.h"

namespace mezzo::kernels {

struct RmsProp {
  static constexpr const char* kName = "RMSprop";
  static constexpr bool kCountsSteps = true;

  double lr = 0;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  void read_options(const auto& read) {
    read("lr", lr);
    read("alpha", alpha);
    read("eps", eps);
    read("weight_decay", weight_decay);
    read("momentum", momentum);
    read("centered", centered);
    read("maximize", maximize);
  }

  // The variance is the difference of two moments, and may be far below their rounding in bf16.
  [[nodiscard]] constexpr MomentList moments() const {
    return {{{.name = "square_avg", .is_used = true, .is_square = true},
             {.name = "momentum_buffer", .is_used = momentum != 0},
             {.name = "grad_avg", .is_used = centered, .narrowest = StateDtype::fp32}}};
  }

  struct Coefficients {
    float gradient_scale;
    float weight_decay;
    float alpha;
    float one_minus_alpha;
    float eps;
    float momentum;
    float lr;
    bool centered;
  };

  [[nodiscard]] Coefficients coefficients(float gradient_scale, std::int64_t /*step*/) const {
    return {.gradient_scale = gradient_scale,
            .weight_decay = static_cast<float>(weight_decay),
            .alpha = static_cast<float>(alpha),
            .one_minus_alpha = static_cast<float>(1 - alpha),
            .eps = static_cast<float>(eps),
            .momentum = static_cast<float>(momentum),
            .lr = static_cast<float>(lr),
            .centered = centered};
  }

  static std::array<RmsProp, 2> examples() {
    return {{{.lr = 1e-3}, {.lr = 1e-3, .weight_decay = 0.1, .momentum = 0.9, .centered = true}}};
  }
};

}  // namespace mezzo::kernels

#endif

#ifdef MEZZO_RULE_ARITHMETIC
namespace mezzo::kernels::HWY_NAMESPACE {

HWY_INLINE Floats apply_rule(const RmsProp::Coefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  gradient = true_gradient(c, weight, gradient);
  Floats square = hn::MulAdd(hn::Mul(gradient, splat(c.one_minus_alpha)), gradient,
                             hn::Mul(moments.template load<0>(), splat(c.alpha)));
  moments.template store<0>(square);
  if (c.centered) {
    Floats mean = moments.template load<2>();
    mean = hn::MulAdd(hn::Sub(gradient, mean), splat(c.one_minus_alpha), mean);
    moments.template store<2>(mean);
    square = hn::Max(hn::NegMulAdd(mean, mean, square), splat(0));
  }
  Floats direction = hn::Div(gradient, hn::Add(hn::Sqrt(square), splat(c.eps)));
  if (c.momentum != 0) {
    direction = hn::MulAdd(moments.template load<1>(), splat(c.momentum), direction);
    moments.template store<1>(direction);
  }
  return hn::NegMulAdd(direction, splat(c.lr), weight);
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
#endif
