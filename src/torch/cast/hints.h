#pragma once

// Note [Hints]
// A mask and a list of positions need more care than other tensors, and that care costs time or
// memory. Their values cannot be read without waiting for a GPU. So the ops that make them leave a
// hint on the result's storage, and arithmetic passes it on. A hint lasts as long as the storage,
// and holds on every thread, so a recomputation decides as the forward pass has.

#include <cstdint>

#include "torch/cast/call.h"

namespace mezzo {

enum class Hint : std::uint8_t {
  none,
  no_mask,     // In fp32: a wave, probabilities, or the product of two tensors.
  positions,   // In fp32 or integers: made from counts or steps, and from nothing else.
  maybe_mask,  // In fp16: made from values that nobody has seen.
  mask,        // Made with a huge number.
};

Hint hint_of(const at::Tensor& tensor);

// Whether it holds integers that may be positions, and not a mask or one-hot rows.
bool holds_counts(const at::Tensor& tensor);

// The same by its values, for which it waits on a GPU. They must be signed, and at least one.
bool reads_as_counts(const at::Tensor& integers);

// Does nothing where no decision could depend on the hint.
void leave_hint(const at::Tensor& tensor, Hint hint);

// What the arguments say about the result of a call that has not run yet.
Hint hint_for_result(const Call& call);

}  // namespace mezzo
