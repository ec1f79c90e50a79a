#pragma once

// What is fixed about each node before the cut is placed: the policy, the schemas, the target and
// the holds, brought down to one demand and one reason.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/onnx.h"
#include "onnx/graph/graph.h"
#include "onnx/plan/fp32_pins.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {

enum class Demand : std::uint8_t { either, low, fp32 };

// Which type an operand has.
enum class Tie : std::uint8_t {
  none,  // It is not fp32 to begin with.
  node,  // The node's.
  fp32,
  low,
  any,  // An input that the node takes as it comes.
};

struct Claim {
  Demand demand = Demand::either;
  std::string_view reason;  // Lives as long as the policy.
  std::vector<Tie> inputs;
  std::vector<Tie> outputs;
  bool creates = false;  // It reads no floating data, so its result can be born in either type.
  bool widens = false;   // When low, it computes in fp32 on inputs that were rounded.
};

struct Claims {
  Dtype dtype = Dtype::fp16;
  std::vector<Claim> nodes;
  std::vector<Bond> bonds;
  bool bonds_hold = false;  // Even against a demand for 16 bits.
  Extents extents;
  int wanted_opset = 0;  // If a later opset would let more of the `low` nodes have 16 bits.
  std::vector<std::string> warnings;
};

// Throws InputError for a banned op, a glob in `low_io` that matches nothing, and an unknown op if
// the policy says so.
Claims make_claims(const Model& model, const Graph& graph, const ConvertOptions& options);

}  // namespace mezzo::onnx
