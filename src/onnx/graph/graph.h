#pragma once

// A model as one flat graph: numbered values and nodes, subgraphs included, with types resolved.
//
// Note [Everything is a node]
// Inputs, outputs and initializers are nodes too, and so is each value that an If, Loop, Scan or
// SequenceMap passes into or out of its subgraphs. So every value has one producer, every use of
// it is an input of some node, and no pass needs a case for control flow.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/policy_changes.h"
#include "onnx/graph/words.h"
#include "onnx/io/model.h"

namespace mezzo::onnx {

using ValueId = std::int32_t;
using NodeId = std::int32_t;
using GraphId = std::int32_t;
inline constexpr std::int32_t kNone = -1;

enum class Container : std::uint8_t { tensor, sequence, optional, optional_sequence, other };

using Shape = std::vector<std::int64_t>;  // -1 where the size is open.

struct Value {
  std::string name;
  GraphId graph = 0;
  NodeId producer = kNone;
  std::vector<NodeId> consumers;  // Once for each use.
  std::int32_t type = 0;          // Of its elements; 0 if nothing tells.
  Container container = Container::tensor;
  std::optional<Shape> shape;
  int namesakes = 0;       // How many earlier values, in other graphs, have the same name.
  bool ambiguous = false;  // Any other value has.
  std::vector<proto::ValueInfoProto*> declarations;  // In its graph's value_info.
};

// One place where the model names a value.
struct Operand {
  ValueId value = kNone;  // kNone for an optional operand that is left out.
  std::string* name = nullptr;
  proto::ValueInfoProto* declaration = nullptr;  // If the place is a graph's input or output.
};

enum class Role : std::uint8_t {
  op,
  channel,  // Reads and writes one value of a control-flow op.
  weight,   // An initializer or a Constant.
  input,    // Of the main graph, like `output`.
  output,
};

struct Node {
  Role role = Role::op;
  std::string op;            // "onnx::MatMul"; empty if the model has no node for it.
  std::string_view family;   // From policies/ops.toml; empty for an unknown op.
  std::uint64_t op_bit = 0;  // Both as Words::bit_of gives them.
  std::uint64_t family_bit = 0;
  GraphId graph = 0;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  proto::NodeProto* proto = nullptr;
  const proto::OpSchema* schema = nullptr;
  // The numbers of a weight or a ConstantOfShape, or an input's default.
  proto::TensorProto* tensor = nullptr;
};

struct Subgraph {
  proto::GraphProto* proto = nullptr;
  std::string path;  // Empty for the main graph, which is the first.
  GraphId parent = kNone;
  const proto::NodeProto* owner = nullptr;
  int loops = 0;  // How many it lies in.
};

// Points into the model, and describes it until that changes. Apart from what a loop feeds back
// and passes in, each node comes after the producers of its inputs.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<Subgraph> graphs;
};

// The model must be sorted and free of functions. Throws InputError if its types disagree.
Graph index(Model& model);

// As the node is known to users.
std::string name_of(const Graph& graph, const Node& node);

// "MatMul", or "com.microsoft::Gelu".
std::string_view short_op(const Node& node);

// Its name, its outputs' names, and the path of the module that it was exported from. Then the same
// for the calls and the control flow that it lies in.
std::vector<std::string> scopes_of(const Graph& graph, const Node& node);

// The attribute's value, or else its schema's default.
std::optional<ArgumentValue> attribute_of(const Node& node, std::string_view name);
std::optional<double> number_of(const Node& node, std::string_view name);
std::vector<std::int64_t> integers_of(const Node& node, std::string_view name);  // Or none.

// The opset in which the node's form of its op appeared.
int opset_since(const Node& node);

// The sizes and names of the dimensions that an input declares for its tensors.
std::optional<std::vector<std::pair<std::int64_t, std::string>>> declared_shape(
    const Operand& port);

// The value of the node's input at `index`, or null.
const Value* input_of(const Graph& graph, const Node& node, std::size_t index);

// How often to go over the nodes so that a fact reaches every loop's body, which comes before the
// channels that feed it.
int passes_over(const Graph& graph);

// Whether a node is one of the ops that `names` lists between spaces, as `short_op` spells them.
inline bool is_any_of(const Node& node, Words names) {
  return names.may_have(node.op_bit) && names.has(short_op(node));
}

inline bool in_families(const Node& node, Words names) {
  return names.may_have(node.family_bit) && names.has(node.family);
}

// Products, convolutions, attention and RNNs: the ops whose arithmetic counts.
bool is_product(const Node& node);

}  // namespace mezzo::onnx
