#pragma once

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Gives a model the one form that the passes know, with the same meaning: sorted, its functions
// inlined, its nodes' names distinct, no value's name shadowed, and its constants tensors. Throws
// InputError if it is invalid.
void normalize(Model& model);

// ONNX's full check, as far as the input passed it. Throws std::logic_error: a pass was wrong.
void check_result(Model& model);

}  // namespace mezzo::onnx
