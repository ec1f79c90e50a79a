#pragma once

// The tensors in which an optimizer's moments are stored, and changes from one type to another.

#include <ATen/core/Tensor.h>

#include <string_view>

#include "kernels/step/rules/all.h"

namespace mezzo {

// A tensor of an optimizer's state. With `scales`, its `values` are the codes of
// Note [Moments in 8 bits].
struct StoredMoment {
  at::Tensor values;
  at::Tensor scales;
};

// The moment that has this key in torch's state, if a rule of the fused step has one.
const kernels::Moment* find_moment(std::string_view name);

// Throws InputError unless these are codes and scales that belong together and to such a moment.
void require_intact_codes(std::string_view name, const StoredMoment& stored);

// The values of codes in fp32, on their device and laid out like them.
at::Tensor decoded(std::string_view name, const StoredMoment& stored);

// `stored` in `type`, on the device of `weight` and laid out like it; a copy only if need be. An
// undefined one gets the moment's initial value.
StoredMoment stored_like(const kernels::Moment& moment, const StoredMoment& stored,
                         const at::Tensor& weight, StateDtype type);

}  // namespace mezzo
