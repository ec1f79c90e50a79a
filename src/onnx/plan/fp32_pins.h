#pragma once

// Why a node must stay in fp32, as far as the graph itself shows.

#include <cstdint>
#include <string_view>
#include <vector>

#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {

enum class Grip : std::uint8_t {
  none,
  soft,  // Gives way if the policy's class for the node is `low`.
  firm,  // Gives way only to a rule whose scope names the node.
  hard,
};

struct Hold {
  Grip grip = Grip::none;
  std::string_view reason;
};

// One for each node. Of two holds on a node the stronger counts, or else the first.
class Holds {
 public:
  explicit Holds(const Graph& graph) : holds_(graph.nodes.size()) {}

  void add(NodeId node, const Hold& hold) {
    if (hold.grip > holds_[node].grip) holds_[node] = hold;
  }
  const Hold& operator[](NodeId node) const { return holds_[node]; }

 private:
  std::vector<Hold> holds_;
};

// Constants that do not fit the format, what is computed from them, and what an epsilon guards.
void hold_by_magnitude(const Graph& graph, const Extents& extents, Dtype dtype, Holds& holds);

// Normalisations, positions, angles, indices, quantization and running sums.
void hold_by_idiom(const Graph& graph, Holds& holds);

// Passes its numbers on without arithmetic.
bool moves_values(const Node& node);

bool scatters_with_reduction(const Node& node);

// Works on each element alone, or only moves them.
bool is_light(const Node& node);

}  // namespace mezzo::onnx
