#pragma once

// Note [Moments in 8 bits]
// A moment is cut into blocks, in the order of its memory. A block's *scale* is its largest
// magnitude, in fp32. Each element has a *code* of one byte, which is a float with three bits of
// mantissa: the top level is the scale itself, and eight levels lower is half as much.
//
// A signed moment has a sign bit and 128 levels, which reach down to 2e-5 of the scale. A moment of
// squares has 256, which reach down to 3e-10. So both cover the same range of gradients. Level 0 of
// a signed moment is zero. That of a square is not, so a square below the range is rounded up: it
// is a divisor, and an update may be damped but must never grow.
//
// Rounding is at random, because Adam's second moment moves by far less than a level in a step. A
// value that lies on a level stays there, so decoding and encoding again loses nothing.

#include <cstddef>
#include <cstdint>

#include "kernels/spans.h"

namespace mezzo::kernels {

inline constexpr std::size_t kCodesPerScale = 128;

struct Codes {
  std::uint8_t* bytes = nullptr;
  float* scales = nullptr;
};

// Between `size` codes and their values. Unlike an update, `encode` rounds to the nearest level.
void encode(const float* values, const Codes& codes, std::size_t size, bool are_squares,
            const Threads& threads);
void decode(const Codes& codes, float* values, std::size_t size, bool are_squares,
            const Threads& threads);

}  // namespace mezzo::kernels
