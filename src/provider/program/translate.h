#pragma once

// From ONNX's ops to a program's steps.

#include <cstdint>
#include <string>
#include <vector>

#include "provider/program/builder.h"

namespace mezzo::provider {

enum class Kind : std::uint8_t { unknown, elementwise, view, source };

Kind kind_of(const Node& node);

// `inputs` and `outputs` name the region's, in the runtime's order. Throws InputError.
Program translate(const Graph& region, const std::vector<std::string>& inputs,
                  const std::vector<std::string>& outputs, Weights& weights);

}  // namespace mezzo::provider
