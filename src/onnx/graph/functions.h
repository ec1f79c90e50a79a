#pragma once

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Replaces each call of a local function by its body, so that each call gets types of its own. What
// is inside is named after the call: "call/node".  Throws InputError
// for recursion, and for a result that is too deep or too large.
void inline_functions(Model& model);

}  // namespace mezzo::onnx
