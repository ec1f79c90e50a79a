#pragma once

// Why a node must stay in fp32, as far as the graph itself shows.

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {

enum class Strength : std::uint8_t {
  none,
  soft,  // Gives way if the policy's class for the node is `low`.
  firm,  // Gives way only to a rule whose scope names the node.
  hard,
};

struct Fp32Constraint {
  Strength strength = Strength::none;
  std::string_view reason;
};

// One for each node. Of two constraints on a node the stronger counts, or else the first.
class Fp32Constraints {
 public:
  explicit Fp32Constraints(const Graph& graph) : constraints_(graph.nodes.size()) {}

  void add(NodeId node, const Fp32Constraint& constraint) {
    if (constraint.strength > constraints_[node].strength) constraints_[node] = constraint;
  }
  const Fp32Constraint& operator[](NodeId node) const { return constraints_[node]; }

 private:
  std::vector<Fp32Constraint> constraints_;
};

// A guess at where a value's numbers lie.
struct Interval {
  double low = -1;
  double high = 1;
  bool constant = false;  // No guess went into it.
  double smallest = 0;    // The least magnitude but zero, if that is known.
};

using Intervals = std::vector<Interval>;  // One for each value.

double magnitude(const Interval& a);

// Constants that do not fit the format, what is computed from them, and what an epsilon guards.
Intervals constrain_by_magnitude(const Graph& graph, const Extents& extents, Dtype dtype,
                                 Fp32Constraints& constraints);

// Values whose rounding a reader would magnify. `is_rounded` says which ports have 16 bits.
void constrain_by_magnification(const Graph& graph, const Intervals& intervals, Dtype dtype,
                                const std::function<bool(const Node&)>& is_rounded,
                                Fp32Constraints& constraints);

// Normalisations, positions, angles, indices, quantization and running sums.
void constrain_by_idiom(const Graph& graph, Fp32Constraints& constraints);

// Passes its numbers on without arithmetic.
bool moves_values(const Node& node);

bool scatters_with_reduction(const Node& node);

bool squares_itself(const Node& node);

// Works on each element alone, or only moves them.
bool is_light(const Node& node);

}  // namespace mezzo::onnx
