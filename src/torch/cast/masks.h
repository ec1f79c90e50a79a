#pragma once

// Keeps finite masks finite. A row that is all -1e9 is harmless in a softmax, and one that is all
// -inf gives NaN. A mask that is infinite in fp32 stays so, and so does an overflow upwards, which
// the loss scaler has to see.

#include "mezzo/dtype.h"
#include "torch/cast/call.h"

namespace mezzo {

// False for layouts and tensor subclasses that may lack elementwise ops.
bool takes_any_op(const at::Tensor& tensor);

// Changes the values of an op's new result, unseen by autograd.
void overwrite(const at::Tensor& result, const at::Tensor& values);

// `tensor` in `dtype`, where finite values stay finite on either side.
at::Tensor saturated(const at::Tensor& tensor, Dtype dtype);

// Whether it is an fp32 tensor that should pass through `raised_into_range` on its way to 16 bits.
bool may_be_fp32_mask(const at::Tensor& tensor);

// Still in fp32, but with no finite value below the range of `dtype`.
at::Tensor raised_into_range(const at::Tensor& tensor, Dtype dtype);

// For a call that is about to add what may be a mask in `dtype`, the least that its result may be:
// the lowest finite number, or -inf where a term is that. Undefined for any other call.
at::Tensor floor_of_sum(const Call& call, Dtype dtype);

void raise_to_floor(const at::Tensor& result, const at::Tensor& floor);

}  // namespace mezzo
