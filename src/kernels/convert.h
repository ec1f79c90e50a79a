#pragma once

#include "kernels/spans.h"

namespace mezzo::kernels {

// Between any two formats. Rounds to nearest with ties to even, and never clamps.
void convert(ConstSpan from, Span to, const Threads& threads);

// Whether `convert` would leave `converted` as it is. False if there is a NaN.
bool converts_to(ConstSpan from, ConstSpan converted, const Threads& threads);

// From fp32. Gives up, with `to` partly written, at a NaN or a value that would have to be rounded.
bool convert_exactly(ConstSpan from, Span to, const Threads& threads);

}  // namespace mezzo::kernels
