#pragma once

// One graph of the runtime's, or one region of it, as plain data.

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "provider/api.h"
#include "provider/program/tensor.h"

namespace mezzo::provider {

struct Value {
  const OrtValueInfo* handle = nullptr;
  std::string name;
  Element type = Element::other;
  std::int64_t rank = 0;  // Also if it is unknown.
  bool is_output = false;
  std::optional<std::size_t> producer;
  std::vector<std::size_t> consumers;
};

using Operand = std::optional<std::size_t>;  // Empty if it is left out.
using Attribute = std::variant<std::int64_t, float, std::string, std::vector<std::int64_t>>;

struct Node {
  std::vector<const OrtNode*> handles;  // Several if it is an idiom.
  std::string name;
  std::string op;  // Empty outside the standard domain, or if another provider has the node.
  std::vector<Operand> inputs;  // With those of its subgraphs.
  std::vector<Operand> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;

  [[nodiscard]] Operand input(std::size_t i) const {
    return i < inputs.size() ? inputs[i] : std::nullopt;
  }

  template <class T>
  [[nodiscard]] T attribute(std::string_view key, const T& otherwise = {}) const {
    const auto found = attributes.find(key);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    return value == nullptr ? otherwise : *value;
  }
};

// 'the MatMul node "x"'.
std::string label_of(const Node& node);

struct Graph {
  Graph(Api api, const OrtGraph& graph);

  // Sets each value's producer and consumers.
  void link();

  [[nodiscard]] Element type_of(Operand value) const {
    return value ? values[*value].type : Element::other;
  }
  [[nodiscard]] bool is_floating(Operand value) const {
    return type_of(value) == Element::fp32 || type_of(value) == Element::bf16;
  }
  [[nodiscard]] const Node* producer(Operand value) const {
    const auto id = value ? values[*value].producer : std::nullopt;
    return id ? &nodes[*id] : nullptr;
  }

  // If nothing can feed another value in its place. It lies in the runtime's memory, which may be
  // freed once the region is compiled.
  [[nodiscard]] std::optional<Tensor> constant(Operand value) const;

  // ONNX Runtime 1.24 cannot show a subgraph the constants that an outer graph has in a file.
  // `constant` denies them, so they must stay among a region's inputs.
  [[nodiscard]] bool is_hidden_constant(Operand value) const;

  Api api;
  std::vector<Value> values;
  std::vector<Node> nodes;  // Each comes after the producers of its inputs.
};

// A dense tensor in the runtime's memory.
Tensor tensor_of(Api api, const OrtValue& value, Element type);

std::vector<const OrtValueInfo*> inputs_of(Api api, const OrtNode& node);
std::vector<const OrtValueInfo*> outputs_of(Api api, const OrtNode& node);

}  // namespace mezzo::provider
