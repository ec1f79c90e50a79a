#pragma once

#include "onnx/io/model.h"
#include "provider/contract.h"

namespace mezzo::onnx {

// Whether any tensor is bf16, in a graph or a function. The model need not be valid.
bool has_bf16(const Model& model);

// What mezzo's provider can run. provider/contract.h explains both.
struct ProviderAbilities {
  bool (*computes)(const Signature& signature);
  bool several_graphs;
};

// Restores to fp32 each bf16 node that neither mezzo's provider nor the CPU provider runs, with
// casts where it meets the others. Inputs and outputs keep their types.
void fit_to_provider(Model& model, const ProviderAbilities& provider);

}  // namespace mezzo::onnx
