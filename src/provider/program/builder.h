#pragma once

// Adds steps to a program, one node at a time.

#include <cstddef>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "provider/graph.h"
#include "provider/ops/matmul.h"
#include "provider/program/program.h"

namespace mezzo::provider {

// By the address of the constant and whether it is transposed, so that layers which share a weight
// share its packed form.
using Weights = std::map<std::pair<const void*, bool>, std::shared_ptr<const Weight>>;

// Its methods take and return variables. Each value of the graph is the variable of its number.
class Builder {
 public:
  Builder(const Graph& graph, Weights& weights);

  void start(const Node& node) { node_ = &node; }
  [[nodiscard]] const Node& node() const { return *node_; }

  // Of the node. Throws InputError if it lacks that one.
  [[nodiscard]] std::size_t input(std::size_t index) const;
  [[nodiscard]] std::optional<Tensor> constant_input(std::size_t index) const;

  // In place of a cast of one of the region's inputs, such as a cache, that input itself.
  [[nodiscard]] std::size_t uncast_input(std::size_t index) const;

  // Null unless the input is a constant matrix.
  std::shared_ptr<const Weight> weight(std::size_t index, bool transposed);

  std::size_t number(float value);
  std::size_t add(decltype(Step::work) work, std::vector<std::size_t> inputs);

  // With a scale or a bias, which must not enlarge `x` as broadcasting could.
  std::size_t adjust(kernels::Operation operation, std::size_t x, std::size_t parameter);

  // Makes the results of the last step the node's outputs.
  void end();

  // `inputs` and `outputs` name the region's, in the runtime's order.
  Program finish(const std::vector<std::string>& inputs,
                 const std::vector<std::string>& outputs) &&;

 private:
  const Graph& graph_;
  Weights& weights_;
  const Node* node_ = nullptr;
  Program program_;
};

}  // namespace mezzo::provider
