#pragma once

// Finds the types of a call's tensors, and changes them.

#include "torch/cast/call.h"

namespace mezzo {

// The types in which a call's castable tensors arrive. Undefined where there is none.
struct Arrivals {
  at::ScalarType data = at::ScalarType::Undefined;      // Of the first input.
  at::ScalarType widest = at::ScalarType::Undefined;    // Tensors without dimensions count last.
  at::ScalarType written = at::ScalarType::Undefined;   // Of the first one that the op writes to.
  at::ScalarType followed = at::ScalarType::Undefined;  // The type that a `follow` op runs in.
  bool writes = false;
};

bool is_castable(const at::Tensor& tensor, const Call& call);

Arrivals survey(const Call& call);

// With `tensors` false, only numbers are fitted to the type.
void cast_arguments(Call& call, at::ScalarType type, bool tensors = true);

void cast_results(Call& call, at::ScalarType type);

}  // namespace mezzo
