// Activations as a kernel computes them that rounds each step of their formulas to fp16.

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "kernels/gemm/narrow.h"
#include "onnx/io/elements.h"
#include "tune/sums/narrow_sums.h"

namespace mezzo::onnx {
namespace {

struct Half {
  // NOLINTNEXTLINE(google-explicit-constructor): formulas mix it with plain numbers.
  Half(double exact) : value(kernels::round_to_fp16(static_cast<float>(exact))) {}
  double value;
};

Half operator+(Half a, Half b) { return a.value + b.value; }
Half operator-(Half a, Half b) { return a.value - b.value; }
Half operator*(Half a, Half b) { return a.value * b.value; }
Half operator/(Half a, Half b) { return a.value / b.value; }

Half exp(Half x) { return std::exp(x.value); }
Half log(Half x) { return std::log(x.value); }
Half abs(Half x) { return std::abs(x.value); }
Half with_sign_of(Half x, Half size) { return x.value == 0 ? 0 : std::copysign(1, x.value) * size; }

Half tanh(Half x) {
  const Half decay = exp(-2 * abs(x));
  return with_sign_of(x, (1 - decay) / (1 + decay));
}

// Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions.
Half erf(Half x) {
  const Half t = 1 / (1 + (0.3275911 * abs(x)));
  Half series = 0;
  for (const double a : {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592})
    series = (series + a) * t;
  return with_sign_of(x, 1 - (series * exp(0 - (x * x))));
}

Half softplus(Half x) { return std::max(x.value, 0.0) + log(1 + exp(0 - abs(x))); }

Half gelu(Half x) { return 0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2))); }

Half approximate_gelu(Half x) {
  const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * (0.5 + (0.5 * tanh(x * ((0.044715 * slope * x * x) + slope))));
}

struct Formula {
  Words ops;
  Half (*of)(Half x);
};

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kFormulas = std::to_array<Formula>({
    {"Asinh", [](Half x) { return with_sign_of(x, log(abs(x) + std::sqrt(((x * x) + 1).value))); }},
    {"Atanh", [](Half x) { return 0.5 * log((1 + x) / (1 - x)); }},
    {"Elu", [](Half x) { return x.value < 0 ? exp(x) - 1 : x; }},
    {"Erf", erf},
    {"Gelu", gelu},
    {"Mish", [](Half x) { return x * tanh(softplus(x)); }},
    {"Sinh", [](Half x) { return 0.5 * (exp(x) - exp(0 - x)); }},
    {"Softplus", softplus},
    {"Tanh", tanh},
});
// NOLINTEND(modernize-use-designated-initializers)

}  // namespace

void emulate_formula(const SumJob& job) {
  constexpr std::size_t kBlock = 1024;
  constexpr std::size_t kStepsInFormula = 64;
  const Node& node = *job.node;
  const auto* row = std::ranges::find_if(
      kFormulas, [&](const Formula& each) { return is_any_of(node, each.ops); });
  const bool approximates = attribute_of(node, "approximate") == ArgumentValue("tanh");
  const auto formula = approximates ? approximate_gelu : row->of;
  const Half below_zero = is_any_of(node, "Elu") ? number_of(node, "alpha").value_or(1) : 1;
  const auto size = static_cast<std::size_t>(count_of(job.operands.exact.shape));
  const std::size_t blocks = (size + kBlock - 1) / kBlock;
  kernels::for_each_row(job.threads, blocks, kBlock * kStepsInFormula, [&](std::size_t block) {
    for (std::size_t i = block * kBlock; i < std::min(size, (block + 1) * kBlock); ++i) {
      const Half x = job.operands.first.data[i];
      job.result[i] = static_cast<float>(formula(x).value * (x.value < 0 ? below_zero.value : 1));
    }
  });
}

}  // namespace mezzo::onnx
