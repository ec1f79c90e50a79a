#pragma once

#include <absl/container/flat_hash_map.h>
#include <string>

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Gives out names that no value or node of a model has.
class Names {
 public:
  Names() = default;
  explicit Names(Model& model);

  // `wish` itself if it is free, and else with a number after it.
  std::string fresh(const std::string& wish);

 private:
  absl::flat_hash_map<std::string, int> taken_;  // With the last number that was tried.
};

// A subgraph may use a name that a graph around it defines later, as the branches of optimum's
// merged decoders do. ONNX's inference then takes the two values for one, so the inner is renamed.
void rename_shadowing_values(Model& model);

}  // namespace mezzo::onnx
