// Adam and AdamW. See Note [What an update rule is].

#ifndef MEZZO_KERNELS_RULES_ADAM_H
#define MEZZO_KERNELS_RULES_ADAM_H

#include "kernels/step/rules/rule.h"

namespace mezzo::kernels {

struct Adam {
  static constexpr const char* kName = "Adam";
  static constexpr bool kCountsSteps = true;

  double lr = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;  // AdamW
  bool amsgrad = false;
  bool maximize = false;

  void read_options(const auto& read) {
    read("lr", lr);
    read("betas", beta1, beta2);
    read("eps", eps);
    read("weight_decay", weight_decay);
    read("decoupled_weight_decay", decoupled_weight_decay);
    read("amsgrad", amsgrad);
    read("maximize", maximize);
  }

  // A running maximum keeps the peaks of rounding noise, which in 8 bits are large.
  [[nodiscard]] constexpr MomentList moments() const {
    return {{{.name = "exp_avg", .is_used = true},
             {.name = "exp_avg_sq", .is_used = true, .is_square = true},
             {.name = "max_exp_avg_sq",
              .is_used = amsgrad,
              .is_square = true,
              .narrowest = StateDtype::bf16}}};
  }

  struct Coefficients {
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

  [[nodiscard]] Coefficients coefficients(float gradient_scale, std::int64_t step) const {
    const auto steps = static_cast<double>(step);
    return {.gradient_scale = gradient_scale,
            .weight_decay = static_cast<float>(decoupled_weight_decay ? 0 : weight_decay),
            .weight_kept = static_cast<float>(decoupled_weight_decay ? 1 - (lr * weight_decay) : 1),
            .one_minus_beta1 = static_cast<float>(1 - beta1),
            .beta2 = static_cast<float>(beta2),
            .one_minus_beta2 = static_cast<float>(1 - beta2),
            .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, steps))),
            .eps = static_cast<float>(eps),
            .step_size = static_cast<float>(lr / (1 - std::pow(beta1, steps))),
            .amsgrad = amsgrad};
  }

  static std::array<Adam, 2> examples() {
    return {{{.lr = 1e-3, .weight_decay = 0.1, .decoupled_weight_decay = true},
             {.lr = 1e-2, .beta2 = 0.5, .weight_decay = 0.1, .amsgrad = true}}};
  }
};

}  // namespace mezzo::kernels

#endif

#ifdef MEZZO_RULE_ARITHMETIC
namespace mezzo::kernels::HWY_NAMESPACE {

HWY_INLINE Floats apply_rule(const Adam::Coefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  gradient = true_gradient(c, weight, gradient);
  Floats mean = moments.template load<0>();
  mean = hn::MulAdd(hn::Sub(gradient, mean), splat(c.one_minus_beta1), mean);
  Floats square = hn::MulAdd(hn::Mul(gradient, splat(c.one_minus_beta2)), gradient,
                             hn::Mul(moments.template load<1>(), splat(c.beta2)));
  moments.template store<0>(mean);
  moments.template store<1>(square);
  if (c.amsgrad) {
    square = hn::Max(square, moments.template load<2>());
    moments.template store<2>(square);
  }
  const Floats denominator = hn::MulAdd(hn::Sqrt(square), splat(c.root_correction), splat(c.eps));
  return hn::NegMulAdd(hn::Div(mean, denominator), splat(c.step_size),
                       hn::Mul(weight, splat(c.weight_kept)));
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
#endif
