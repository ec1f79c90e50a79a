#pragma once

#include <cstdint>
#include <optional>

#include "mezzo/dtype.h"
#include "mezzo/loss_scale.h"
#include "mezzo/policy.h"
#include "mezzo/state_dtype.h"

namespace mezzo {

enum class Level : std::uint8_t {
  O0,  // Everything in fp32.
  O1,  // fp32 weights; ops by policy.
  O2,  // 16-bit weights with exact fp32 masters; ops by policy.
  O3,  // 16-bit weights and moments, rounded at random; ops by policy.
};

// The `{}` on each member lets designated initializers leave it out without a warning.
// NOLINTBEGIN(readability-redundant-member-init)
struct Options {
  Level level = Level::O2;
  Dtype dtype = Dtype::bf16;
  Policy policy{};
  // Without a value: dynamic for fp16, none for bf16.
  std::optional<LossScale> loss_scale{};
  // Clips the true gradients to this L2 norm.
  std::optional<double> max_grad_norm{};
  // fp32 gives 16-bit weights fp32 gradients. Without a value, each has its weight's type.
  std::optional<Dtype> grad_dtype{};
  // Of the optimizer's moments. Without a value: bf16 for 16-bit weights at O3, and else fp32.
  std::optional<StateDtype> state_dtype{};
};
// NOLINTEND(readability-redundant-member-init)

struct Stats {
  double loss_scale = 1;  // For the next backward pass.
  bool skipped = false;   // The last step.
  std::int64_t skipped_steps = 0;
  double grad_norm = 0;  // In the last step, unscaled and before clipping.
};

}  // namespace mezzo
