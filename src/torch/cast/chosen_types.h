#pragma once

// The ops whose type the caller chooses: conversions, and those that make a tensor.
//
// Note [A weight's type]
// Models write `arange(n, dtype=weight.dtype)` or `positions.to(x.dtype)`. Under torch.autocast
// that is fp32, and it has 16 bits only because mezzo has cast the weights. So inside a model,
// positions, random numbers and constants that those 16 bits would spoil come in fp32. Each op that
// reads them takes mixed types anyway. Under `mezzo.autocast` the weights are the caller's, and so
// is the type.

#include "torch/cast/call.h"
#include "torch/cast/region.h"

namespace mezzo {

// For an op of a kind that `has_chosen_type`.
void run_in_chosen_type(Call& call, const Region& region);

// Makes the call's `dtype` fp32 if it stands for that. Returns whether it has.
bool widen_dtype_argument(Call& call, const Region& region);

// Whether a model that asks for `type` in `region` gets fp32 for values that need it.
bool stands_for_fp32(at::ScalarType type, const Region& region);

// Changes the type of `target` to fp32, in place, if it `stands_for_fp32`. That cannot be done if
// autograd has recorded it, or if it shares its memory with any tensor but its base. Returns
// whether it has.
bool widen_in_place(const at::Tensor& target, const Region& region);

// For when `source` is about to be written to `target`. Makes sure that positions stay exact, or
// warns.
void make_room_for(const at::Tensor& source, const at::Tensor& target, const Region& region);

// Keeps the fp32 draws of a call from being rounded to an end of their range, such as 0 or 1.
class DrawLimits {
 public:
  DrawLimits(const Call& call, Dtype dtype);
  [[nodiscard]] at::Tensor applied_to(const at::Tensor& draws) const;

 private:
  double lowest_;
  double highest_;
};

}  // namespace mezzo
