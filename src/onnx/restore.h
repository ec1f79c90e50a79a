#pragma once

#include "onnx/model.h"

namespace mezzo::onnx {

// Makes every fp16 and bf16 tensor of a normalized model fp32. Its casts stay, as idle ones.
void widen(Model& model);

// Turns any model into plain fp32, and checks the result.
void restore(Model& model);

}  // namespace mezzo::onnx
