#pragma once

// One region of a graph, as a list of steps. Nothing in it depends on shapes.

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "provider/graph.h"
#include "provider/ops/op.h"

namespace mezzo::provider {

struct Step {
  const Op* op = nullptr;
  Attributes attributes;
  std::string label;            // For messages.
  std::vector<Operand> inputs;  // The numbers of variables, which are those of the graph's values.
  std::vector<Operand> outputs;
  std::vector<Element> types;
  Tensors packs;
  bool at_once = false;  // Planning needs the numbers of its results.
};

struct Variable {
  Tensor constant;  // It has no buffer if only its shape is read, and no type if it is no constant.
  std::optional<std::size_t> output;  // Its place among the region's.
  std::size_t last_step = 0;          // That writes it, or reads its numbers.
};

struct Program {
  std::vector<Variable> variables;
  std::vector<Step> steps;
  std::vector<std::pair<Operand, Element>> inputs;  // In the runtime's order.
  std::size_t outputs = 0;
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

// The results of a step, of their declared types. Throws InputError, which names the node.
Tensors plan_step(Planner& planner, const Step& step, Tensors inputs);

// One of a run's inputs, which is dense and row-major.
struct Input {
  const void* data = nullptr;
  std::span<const std::int64_t> shape;
};

std::unique_ptr<Plan> make_plan(const Program& program, std::span<const Input> inputs);

}  // namespace mezzo::provider
