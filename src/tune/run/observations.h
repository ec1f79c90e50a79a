#pragma once

#include <map>
#include <string>
#include <utility>

#include "onnx/graph/graph.h"
#include "tune/run/probe.h"

namespace mezzo::onnx {

// A tensor is the same quantity in two models if it has the same name, and as many namesakes.
class Observations {
 public:
  void add(const Value& value, Observation observation) {
    all_.emplace(std::pair(value.name, value.namesakes), std::move(observation));
  }

  // Null if it has no probe, or never ran.
  [[nodiscard]] const Observation* find(const Value& value) const {
    const auto found = all_.find({value.name, value.namesakes});
    return found == all_.end() ? nullptr : &found->second;
  }

  // The graph with the shapes that were seen.
  [[nodiscard]] Graph with_shapes(Graph graph) const {
    for (Value& value : graph.values) {
      if (const Observation* seen = find(value)) value.shape = seen->shape;
    }
    return graph;
  }

 private:
  std::map<std::pair<std::string, int>, Observation> all_;
};

}  // namespace mezzo::onnx
