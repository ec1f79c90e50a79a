#pragma once

#include <cstdint>

#include "kernels/spans.h"

namespace mezzo::kernels {

// Whether an element is dropped is a hash of the key and its index, so no mask has to be kept.
struct Dropout {
  double probability = 0;  // Below 1.
  std::uint64_t key = 0;
};

// Multiplies each element by 0 or by 1 / (1 - probability). `to` has the type of `from`.
void drop(const Dropout& dropout, ConstSpan from, void* to, const Threads& threads);

}  // namespace mezzo::kernels
