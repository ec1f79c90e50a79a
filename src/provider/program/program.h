#pragma once

// One region of a graph, as a list of steps. Nothing in it depends on shapes.

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "provider/graph.h"
#include "provider/ops/op.h"

namespace mezzo::provider {

// Planning walks through these while they are in no cache, so they keep what it reads close.
struct Step {
  const Op* op = nullptr;
  bool at_once = false;    // Planning needs the numbers of its results.
  Few<Operand, 3> inputs;  // The numbers of variables, which are those of the graph's values.
  Few<Operand, 1> outputs;
  Few<Element, 8> types;
  std::vector<Tensor> packs;
  Attributes attributes;
  std::string label;  // For messages.
};

struct Variable {
  // It has no buffer if only its shape is read.
  std::shared_ptr<const Tensor> constant;
  std::optional<std::uint32_t> output;  // Its place among the region's.
  std::uint32_t last_step = 0;          // That writes it, or reads its numbers.
  std::uint32_t home = 0;               // While planning. Variables take turns in a few of those.
};

struct Program {
  std::vector<Variable> variables;
  std::vector<Step> steps;
  std::vector<std::pair<Operand, Element>> inputs;  // In the runtime's order.
  std::size_t outputs = 0;
  std::size_t homes = 0;
};

// Lets the layers which share a weight share its packed form.
struct PackedWeights {
  WeightMemory memory;
  std::map<std::tuple<std::string, const Op*, decltype(Attributes::values)>, Tensor> by_use;
};

// Folds constants and packs weights. `inputs` and `outputs` name the region's, in the runtime's
// order. Throws InputError.
Program translate(const Graph& region, const std::vector<std::string>& inputs,
                  const std::vector<std::string>& outputs, PackedWeights& weights);

Call call_of(Planner& planner, const Step& step);

// Leaves the results in the call, which has the inputs, with their declared types. Throws
// InputError, which names the node.
void plan_step(const Step& step, Call& call);

// One of a run's inputs, which is dense and row-major.
struct Input {
  const void* data = nullptr;
  std::span<const std::int64_t> shape;
};

std::unique_ptr<Plan> make_plan(const Program& program, std::span<const Input> inputs);

}  // namespace mezzo::provider
