#pragma once

#include "kernels/spans.h"

namespace mezzo::kernels {

// Between any two formats. Rounds to nearest with ties to even, and never clamps.
void convert(ConstSpan from, Span to, const Threads& threads);

// The arguments of one `convert`.
struct Conversion {
  ConstSpan from;
  Span to;
};

// From fp32. Gives up, with `to` partly written, at a NaN or a value that would have to be rounded.
bool convert_exactly(ConstSpan from, Span to, const Threads& threads);

}  // namespace mezzo::kernels
