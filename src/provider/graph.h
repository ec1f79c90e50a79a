#pragma once

// One graph of the runtime's, or one region of it, as plain data.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "provider/api.h"
#include "provider/contract.h"
#include "provider/program/tensor.h"

namespace mezzo::provider {

struct Value {
  const OrtValueInfo* handle = nullptr;
  std::string name;
  Element type = Element::other;
  std::int64_t rank = 0;  // Also if it is unknown.
  bool is_output = false;
  bool is_replaced = false;  // An initializer that the session's options give other numbers.
  std::optional<std::size_t> producer;
  std::vector<std::size_t> consumers;
};

using Operand = std::optional<std::size_t>;  // Empty if it is left out.

struct Node {
  std::vector<const OrtNode*> handles;  // Several if it is an idiom.
  std::string name;
  std::string op;               // As a Signature has it, or empty if another provider has the node.
  std::vector<Operand> inputs;  // With those of its subgraphs.
  std::vector<Operand> outputs;
  Attributes attributes;

  [[nodiscard]] Operand input(std::size_t i) const {
    return i < inputs.size() ? inputs[i] : std::nullopt;
  }
};

// 'the MatMul node "x"'.
std::string label_of(const Node& node);

struct Graph {
  Graph(Api api, const OrtGraph& graph, const OrtSessionOptions& options);

  // Sets each value's producer and consumers.
  void link();

  [[nodiscard]] Element type_of(Operand value) const {
    return value ? values[*value].type : Element::other;
  }
  [[nodiscard]] bool is_floating(Operand value) const {
    return provider::is_floating(type_of(value));
  }
  [[nodiscard]] const Node* producer(Operand value) const {
    const auto id = value ? values[*value].producer : std::nullopt;
    return id ? &nodes[*id] : nullptr;
  }

  [[nodiscard]] Signature signature_of(const Node& node) const;

  // If nothing can feed another value in its place. It lies in the runtime's memory, which may be
  // freed once the region is compiled.
  [[nodiscard]] std::optional<Tensor> constant(Operand value) const;

  // The runtime does not show a replaced constant's numbers, and 1.24 cannot show a subgraph those
  // that an outer graph has in a file. `constant` denies both, so they must stay among a region's
  // inputs.
  [[nodiscard]] bool is_hidden_constant(Operand value) const;

  Api api;
  std::vector<Value> values;
  std::vector<Node> nodes;  // Each comes after the producers of its inputs.
};

// A dense tensor in the runtime's memory.
Tensor tensor_of(Api api, const OrtValue& value);

std::vector<const OrtValueInfo*> inputs_of(Api api, const OrtNode& node);
std::vector<const OrtValueInfo*> outputs_of(Api api, const OrtNode& node);

}  // namespace mezzo::provider
