#pragma once

#include <cstdint>

#include "tune/data/samples.h"

namespace mezzo::onnx {

// Rounds between floating types. Between other types of real numbers it loses no value, or throws
// InputError, which says what was expected and what came.
Array cast_array(Array array, std::int32_t type);

}  // namespace mezzo::onnx
