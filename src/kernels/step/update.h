#pragma once

// The second pass of a step: unscale, clip, move the moments and the master, write the weight.
// The rules and their options are those of torch.optim.

#include <array>
#include <cstdint>
#include <span>
#include <variant>

#include "kernels/step/gradients.h"
#include "kernels/step/weights.h"

namespace mezzo::kernels {

// Its one moment, which it has if `momentum` is not zero, is the momentum buffer.
struct Sgd {
  double lr = 0;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

// Its moments are the averages of the gradient and of its square, and with `amsgrad` the
// maximum of the latter.
struct Adam {
  double lr = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;  // AdamW
  bool amsgrad = false;
  bool maximize = false;
};

using UpdateRule = std::variant<Sgd, Adam>;

// Moments are bf16, rounded at random, beside 16-bit weights without a master, and else fp32.
constexpr Dtype moment_type(Dtype weights, bool has_master) {
  return weights == Dtype::fp32 || has_master ? Dtype::fp32 : Dtype::bf16;
}

struct Update {
  UpdateRule rule;
  Weights weights;
  ScaledGradient gradient;  // In fp32 or in the weights' format.
  std::array<void*, 3> moments = {};
  std::int64_t step = 1;  // 1 for the first update of these moments, which must then be zero.
  std::uint32_t noise_key = 0;
  // If given, a `clip_factor` in the device's memory. One that is not 0 or more skips the update.
  const float* clip = nullptr;
};

void apply_updates(std::span<const Update> updates, const Threads& threads);

}  // namespace mezzo::kernels
