#pragma once

// Note [Softmax in fp32]
// Rounded probabilities do not sum to 1, reach 1 too early, and in fp16 end at 6e-8. So a softmax
// of 16-bit logits returns fp32, as under CUDA's autocast. But it saves only 16 bits:
//
// - Usually those are its logits, from which backward computes the exact probabilities again.
// - In attention they are the rounded probabilities, which the following product then takes as its
//   operand, and so saves too. They are too coarse for the gradient of a logarithm. So if any such
//   op reads the result, or if it outlives the region, backward keeps the fp32 result as well. The
//   same goes for what dropout makes of the result.
//
// Self-attention in bf16 is the exception, because it is most of the work of an eager transformer,
// and bf16 has the range that its probabilities need. There the result has 16 bits.

#include "torch/cast/call.h"

namespace mezzo {

// Whether the call is a softmax whose result should be fp32.
bool is_wide_softmax(const Call& call);

void run_wide_softmax(Call& call);

// `tensor.to(type)` without a copy, if a softmax has saved just that. Otherwise undefined.
at::Tensor saved_probabilities(const at::Tensor& tensor, at::ScalarType type);

// For each call before it runs.
void note_readers_of_softmax(const Call& call);

// For the result of a dropout, whose readers count as those of its input.
void note_dropped_softmax(const at::Tensor& result);

// For when this thread has left its last region, and no reader will be seen any more.
void note_escaped_softmaxes();

}  // namespace mezzo
