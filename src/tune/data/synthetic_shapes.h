#pragma once

// Sizes for the dimensions that a model leaves open.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tune/data/samples.h"

namespace mezzo::onnx {

using ShapesByName = std::map<std::string, std::vector<std::int64_t>>;

// The shape of each input. `given` is keyed by an input's or a dimension's name. Throws InputError.
ShapesByName choose_shapes(std::span<const Input> inputs, const ShapesByName& given);

}  // namespace mezzo::onnx
