#pragma once

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Moves the model to a later opset with ONNX's version converter. If that fails, or its result does
// not pass the full check, the model stays as it is. Either way it gets a warning that says so.
bool raise_opset(Model& model, int opset);

}  // namespace mezzo::onnx
