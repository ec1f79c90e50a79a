// Adagrad. See Note [What an update rule is].

#ifndef MEZZO_KERNELS_RULES_ADAGRAD_H
#define MEZZO_KERNELS_RULES_ADAGRAD_H

#include "kernels/step/rules/rule.h"

namespace mezzo::kernels {

struct Adagrad {
  static constexpr const char* kName = "Adagrad";
  static constexpr bool kCountsSteps = true;

  double lr = 0;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;

  void read_options(const auto& read) {
    read("lr", lr);
    read("lr_decay", lr_decay);
    read("weight_decay", weight_decay);
    read("initial_accumulator_value", initial_accumulator_value);
    read("eps", eps);
    read("maximize", maximize);
  }

  [[nodiscard]] constexpr MomentList moments() const {
    return {{{.name = "sum",
              .is_used = true,
              .initial_value = initial_accumulator_value,
              .is_square = true}}};
  }

  struct Coefficients {
    float gradient_scale;
    float weight_decay;
    float eps;
    float step_size;
  };

  [[nodiscard]] Coefficients coefficients(float gradient_scale, std::int64_t step) const {
    return {.gradient_scale = gradient_scale,
            .weight_decay = static_cast<float>(weight_decay),
            .eps = static_cast<float>(eps),
            .step_size = static_cast<float>(lr / (1 + (static_cast<double>(step - 1) * lr_decay)))};
  }

  static std::array<Adagrad, 1> examples() {
    return {{{.lr = 0.01, .lr_decay = 0.1, .weight_decay = 0.1}}};
  }
};

}  // namespace mezzo::kernels

#endif

#ifdef MEZZO_RULE_ARITHMETIC
namespace mezzo::kernels::HWY_NAMESPACE {

HWY_INLINE Floats apply_rule(const Adagrad::Coefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  gradient = true_gradient(c, weight, gradient);
  const Floats sum = hn::MulAdd(gradient, gradient, moments.template load<0>());
  moments.template store<0>(sum);
  const Floats direction = hn::Div(gradient, hn::Add(hn::Sqrt(sum), splat(c.eps)));
  return hn::NegMulAdd(direction, splat(c.step_size), weight);
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
#endif
