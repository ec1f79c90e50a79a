#pragma once

#include "tune/data/samples.h"

namespace mezzo::onnx {

// The error of one output, as OutputError defines it. Where the expected numbers are all zero, the
// distance is absolute.
double distance(const Arrays& expected, const Arrays& actual);

// False if the arrays are empty, or hold only NaNs and infinities.
bool has_numbers(const Arrays& arrays);

}  // namespace mezzo::onnx
