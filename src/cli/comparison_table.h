#pragma once

#include <string>

#include "deploy/bench.h"

namespace mezzo::cli {

std::string comparison_table(const onnx::Comparison& comparison);

}  // namespace mezzo::cli
