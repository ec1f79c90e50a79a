#pragma once

#include "core/provider_contract.h"
#include "onnx/io/model.h"

namespace mezzo::onnx {

// Whether any tensor is bf16, in a graph or a function. The model need not be valid.
bool has_bf16(const Model& model);

// Restores to fp32 each bf16 node that neither mezzo's provider nor the CPU provider runs, with
// casts where it meets the others. Inputs and outputs keep their types.
void fit_to_provider(Model& model, ProviderSupport support);

}  // namespace mezzo::onnx
