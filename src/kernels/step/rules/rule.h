#pragma once

// Note [What an update rule is]
// A rule is one type in one file of this folder, and follows the optimizer of the same name in
// torch.optim. Its fields are the options of a parameter group, with `maximize` among them. It has:
//
//   kName          The name by which Python asks for it.
//   kCountsSteps   Whether torch keeps a count of steps in its state.
//   read_options   Calls `read` with the key of each option and the field or fields that get it.
//   moments        The tensors that it keeps for each parameter. It uses the first if it uses any.
//   Coefficients   What is the same for all elements. `gradient_scale` and `weight_decay` are part.
//   coefficients   Works those out in double precision. The first step has the number 1.
//   examples       Settings that reach each branch of its arithmetic, for a GPU's self-test.
//
// The file ends with `apply_rule`, the arithmetic of one element, which returns the new weight. It
// is compiled once for each SIMD target and for the GPU, so it stands outside the include guard. It
// knows nothing of how weights, gradients and moments are stored.

#include <array>
#include <cmath>
#include <cstdint>

#include "mezzo/state_dtype.h"

namespace mezzo::kernels {

struct Moment {
  const char* name = nullptr;  // Its key in torch's state.
  bool is_used = false;        // With the options at hand.
  double initial_value = 0;
  bool is_square = false;  // A mean or a sum of squares, by whose root the rule divides.
  StateDtype narrowest = StateDtype::int8;  // Whose rounding it bears.
};

inline constexpr std::size_t kMostMoments = 3;
inline constexpr std::size_t kMostCodedMoments = 2;  // Only the first ones can have 8 bits.
using MomentList = std::array<Moment, kMostMoments>;

}  // namespace mezzo::kernels
