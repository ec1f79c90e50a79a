#pragma once

// Note [The widened route]
// Without instructions for a 16-bit format, PyTorch's products in it are up to 100 times slower
// than in fp32. There a product widens its inputs, multiplies in fp32 and rounds once, in forward
// and backward, and saves only the 16-bit tensors. That is also how a GPU rounds.

#include <c10/core/ScalarType.h>

#include <optional>

namespace mezzo {

// Whether products in `type` take the widened route on this CPU.
bool widens(c10::ScalarType type);

// Whether products in `type` run on mezzo's own kernels: widened, or with AVX512-BF16. On AMX they
// are oneDNN's.
bool has_own_products(c10::ScalarType type);

// Whether oneDNN has fast kernels for `type` on this CPU, whatever a test has forced.
bool onednn_has(c10::ScalarType type);

// For tests: overrules the CPU for the whole process, or with no value stops doing so.
void force_widening(std::optional<bool> widen);

// Tells the user what that route does for them, if `type` takes it.
void warn_once_of_widening(c10::ScalarType type);

}  // namespace mezzo
