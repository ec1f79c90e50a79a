#pragma once

#include <string_view>

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Whether an attribute of that name holds a TensorProto.DataType.
bool names_a_type(std::string_view attribute);

// Makes fp32 the 16-bit types and tensors in a node's attributes.
void widen(Model& model, proto::NodeProto& node);

// Makes every fp16 and bf16 tensor of a normalized model fp32. Its casts stay, as idle ones.
void widen(Model& model);

// Turns any model into plain fp32, and checks the result.
void restore(Model& model);

}  // namespace mezzo::onnx
