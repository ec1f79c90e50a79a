#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Whether any tensor is bf16, in a graph or a function. The model need not be valid.
bool has_bf16(const Model& model);

// What mezzo's provider can run. provider/contract.h explains both.
struct ProviderAbilities {
  bool (*computes)(std::string_view op, std::span<const std::int32_t> types, std::size_t outputs);
  bool several_graphs;
};

// Restores to fp32 each bf16 node that neither mezzo's provider nor the CPU provider runs, with
// casts where it meets the others. Inputs and outputs keep their types.
void fit_to_provider(Model& model, const ProviderAbilities& provider);

}  // namespace mezzo::onnx
