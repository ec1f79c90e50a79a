// Builds a Graph. See Note [Everything is a node].

#include <absl/container/flat_hash_map.h>
#include <format>
#include <ranges>

#include "core/op_table.h"
#include "mezzo/error.h"
#include "onnx/graph/graph.h"
#include "onnx/graph/inference.h"
#include "onnx/graph/schemas.h"
#include "onnx/graph/union_find.h"
#include "onnx/io/elements.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

using Operands = std::vector<Operand>;

// A graph's inputs and outputs, as its owner sees them.
struct Ports {
  Operands inputs;
  Operands outputs;
};

Container container_of(const proto::TypeProto& type) {
  if (type.has_tensor_type()) return Container::tensor;
  if (type.sequence_type().elem_type().has_tensor_type()) return Container::sequence;
  const proto::TypeProto& inner = type.optional_type().elem_type();
  if (inner.has_tensor_type()) return Container::optional;
  if (inner.sequence_type().elem_type().has_tensor_type()) return Container::optional_sequence;
  return Container::other;
}

void describe(Value& value, const proto::TypeProto& type) {
  value.type = element_type(type);
  value.container = container_of(type);
  if (!type.tensor_type().has_shape()) return;
  Shape& shape = value.shape.emplace();
  shape.reserve(type.tensor_type().shape().dim_size());
  for (const auto& size : type.tensor_type().shape().dim()) {
    shape.push_back(size.has_dim_value() && size.dim_value() >= 0 ? size.dim_value() : -1);
  }
}

proto::TensorProto* tensor_of(proto::NodeProto& node) {
  if (!is_op(node, "Constant") && !is_op(node, "ConstantOfShape")) return nullptr;
  for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_t()) return attribute.mutable_t();
    if (attribute.has_sparse_tensor()) return attribute.mutable_sparse_tensor()->mutable_values();
  }
  return nullptr;
}

class Indexer {
 public:
  Indexer(Model& model, Inference inference) : model_(model), inference_(std::move(inference)) {}

  Graph run() && {
    const proto::GraphProto& main = model_.proto().graph();
    graph_.nodes.reserve(main.node_size() + main.initializer_size() + main.input_size() +
                         main.output_size());
    graph_.values.reserve(graph_.nodes.capacity());
    const Ports ports = add_graph({.proto = model_.proto().mutable_graph()});
    for (const Operand& output : ports.outputs) add({.role = Role::output, .inputs = {output}});
    return std::move(graph_);
  }

 private:
  struct Scope {
    GraphId graph;
    const Inference::Types* types;
    absl::flat_hash_map<std::string_view, ValueId> values;
  };

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(std::format("{} is not a valid model: {}", model_.name, problem));
  }

  Operand define(std::string* name, proto::ValueInfoProto* declaration = nullptr) {
    if (name->empty()) return {};
    Scope& scope = scopes_.back();
    const auto id = static_cast<ValueId>(graph_.values.size());
    Value& value = graph_.values.emplace_back(Value{.name = *name, .graph = scope.graph});
    if (const auto type = scope.types->find(*name); type != scope.types->end()) {
      describe(value, *type->second);
    }
    scope.values[*name] = id;
    if (!has_subgraphs_) return {.value = id, .name = name, .declaration = declaration};
    if (const auto [last, fresh] = last_named_.emplace(*name, id); !fresh) {
      Value& earlier = graph_.values[std::exchange(last->second, id)];
      value.ambiguous = earlier.ambiguous = true;
      value.namesakes = earlier.namesakes + 1;
    }
    return {.value = id, .name = name, .declaration = declaration};
  }

  Operand use(std::string* name, proto::ValueInfoProto* declaration = nullptr) {
    if (name->empty()) return {};
    for (const Scope& scope : std::views::reverse(scopes_)) {
      if (const auto found = scope.values.find(*name); found != scope.values.end()) {
        return {.value = found->second, .name = name, .declaration = declaration};
      }
    }
    refuse(std::format(R"(nothing produces "{}")", *name));
  }

  void add(Node node) {
    const auto id = static_cast<NodeId>(graph_.nodes.size());
    for (const Operand& input : node.inputs) {
      if (input.value != kNone) graph_.values[input.value].consumers.push_back(id);
    }
    for (const Operand& output : node.outputs) {
      if (output.value != kNone) graph_.values[output.value].producer = id;
    }
    graph_.nodes.push_back(std::move(node));
  }

  void add_initializer(proto::TensorProto& tensor, const auto& dims) {
    const Scope& scope = scopes_.back();
    if (const auto input = scope.values.find(tensor.name()); input != scope.values.end()) {
      const NodeId producer = graph_.values[input->second].producer;
      if (producer == kNone) refuse(std::format(R"(a subgraph defines "{}" twice)", tensor.name()));
      graph_.nodes[producer].tensor = &tensor;
      return;
    }
    const Operand output = define(tensor.mutable_name());
    if (output.value == kNone) refuse("an initializer has no name");
    Value& value = graph_.values[output.value];
    value.type = tensor.data_type();
    value.container = Container::tensor;
    value.shape.emplace(dims.begin(), dims.end());
    add({.role = Role::weight, .graph = scope.graph, .outputs = {output}, .tensor = &tensor});
  }

  Ports add_graph(Subgraph subgraph) {
    proto::GraphProto& graph = *subgraph.proto;
    const auto id = static_cast<GraphId>(graph_.graphs.size());
    graph_.graphs.push_back(std::move(subgraph));
    scopes_.push_back({.graph = id, .types = &inference_.types.at(&graph)});
    scopes_.back().values.reserve(graph.node_size() + graph.initializer_size());
    Ports ports;
    for (proto::ValueInfoProto& input : *graph.mutable_input()) {
      ports.inputs.push_back(define(input.mutable_name(), &input));
      if (id == 0) add({.role = Role::input, .outputs = {ports.inputs.back()}});
    }
    for (proto::TensorProto& dense : *graph.mutable_initializer())
      add_initializer(dense, dense.dims());
    for (proto::SparseTensorProto& sparse : *graph.mutable_sparse_initializer()) {
      add_initializer(*sparse.mutable_values(), sparse.dims());
    }
    for (proto::NodeProto& node : *graph.mutable_node()) add_op(node, id);
    for (proto::ValueInfoProto& output : *graph.mutable_output()) {
      ports.outputs.push_back(use(output.mutable_name(), &output));
    }
    for (proto::ValueInfoProto& declaration : *graph.mutable_value_info()) {
      const auto found = scopes_.back().values.find(declaration.name());
      if (found == scopes_.back().values.end()) continue;
      graph_.values[found->second].declarations.push_back(&declaration);
    }
    scopes_.pop_back();
    return ports;
  }

  // A node of this op without operands.
  const Node& kind_of(const proto::NodeProto& proto) {
    const std::string op =
        (proto.domain().empty() ? "onnx" : proto.domain()) + "::" + proto.op_type();
    const auto [entry, fresh] = kinds_.try_emplace(op);
    if (fresh) {
      const KnownOp* known = find_op(op);
      const int opset = opset_of(model_.proto(), proto.domain());
      entry->second = {.role = op == "onnx::Constant" ? Role::weight : Role::op,
                       .op = op,
                       .family = known == nullptr ? "" : std::string_view(known->family),
                       .schema = find_schema(proto.op_type(), proto.domain(), opset)};
      entry->second.op_bit = Words::bit_of(short_op(entry->second));
      entry->second.family_bit = Words::bit_of(entry->second.family);
    }
    return entry->second;
  }

  void add_op(proto::NodeProto& proto, GraphId id) {
    Node node = kind_of(proto);
    node.graph = id;
    node.proto = &proto;
    node.tensor = tensor_of(proto);
    node.inputs.reserve(proto.input_size());
    for (std::string& name : *proto.mutable_input()) node.inputs.push_back(use(&name));
    std::vector<Ports> bodies;
    for_each_subgraph(proto, [&](proto::GraphProto& inner, const std::string& attribute) {
      const Subgraph& outer = graph_.graphs[id];
      const std::string path = std::format("{}/{}", name_of(proto), attribute);
      bodies.push_back(add_graph({.proto = &inner,
                                  .path = id == 0 ? path : std::format("{}/{}", outer.path, path),
                                  .parent = id,
                                  .owner = &proto,
                                  .loops = outer.loops + (is_op(proto, "If") ? 0 : 1)}));
    });
    for (std::string& name : *proto.mutable_output()) node.outputs.push_back(define(&name));
    if (!bodies.empty()) add_channels(node, bodies);
    add(std::move(node));
  }

  // Moves operands from the op and its subgraphs to channels. The op gets all that remain.
  void add_channels(Node& node, std::vector<Ports>& bodies) {
    const auto take = [&](Operands& operands, std::ptrdiff_t index) {
      if (index < 0 || index >= std::ssize(operands)) {
        refuse(std::format(R"(the inputs and outputs of "{}" do not match those of its subgraph)",
                           name_of(*node.proto)));
      }
      return std::exchange(operands[index], {});
    };
    const auto channel = [&](Operands reads, Operands writes) {
      add({.role = Role::channel,
           .op = node.op,
           .family = node.family,
           .op_bit = node.op_bit,
           .family_bit = node.family_bit,
           .graph = node.graph,
           .inputs = std::move(reads),
           .outputs = std::move(writes),
           .proto = node.proto,
           .schema = node.schema});
    };
    Ports& body = bodies.front();
    const std::ptrdiff_t outputs = std::ssize(node.outputs);
    if (is_any_of(node, "If") && bodies.size() == 2) {
      for (std::ptrdiff_t i = 0; i < outputs; ++i) {
        channel({take(body.outputs, i), take(bodies[1].outputs, i)}, {take(node.outputs, i)});
      }
    } else if (is_any_of(node, "Loop Scan SequenceMap")) {
      // A Loop's body first takes the trip and the condition, and first returns the condition.
      const bool loop = is_any_of(node, "Loop");
      const std::ptrdiff_t first = loop ? 2 : 0;
      const std::ptrdiff_t passed = std::ssize(body.inputs) - first;
      const std::ptrdiff_t skipped = std::ssize(node.inputs) - passed;
      const auto scanned = loop ? 0 : number_of(node, "num_scan_inputs").value_or(passed);
      const auto states = passed - static_cast<std::ptrdiff_t>(scanned);
      node.outputs.resize(std::max(outputs, std::min(states, passed)));
      for (std::ptrdiff_t i = 0; i < passed; ++i) {
        Operands reads = {take(node.inputs, skipped + i)};
        Operands writes = {take(body.inputs, first + i)};
        if (i < states) reads.push_back(take(body.outputs, (first / 2) + i));
        if (i < states) writes.push_back(take(node.outputs, i));
        channel(std::move(reads), std::move(writes));
      }
      for (std::ptrdiff_t i = states; i < outputs; ++i) {
        channel({take(body.outputs, (first / 2) + i)}, {take(node.outputs, i)});
      }
    }
    for (const Ports& ports : bodies) {
      node.inputs.insert(node.inputs.end(), ports.outputs.begin(), ports.outputs.end());
      node.outputs.insert(node.outputs.end(), ports.inputs.begin(), ports.inputs.end());
    }
    node.schema = nullptr;  // Its operands are no longer the schema's.
  }

  Model& model_;
  Inference inference_;
  bool has_subgraphs_ = inference_.types.size() > 1;
  Graph graph_;
  std::vector<Scope> scopes_;
  absl::flat_hash_map<std::string_view, ValueId> last_named_;
  absl::flat_hash_map<std::string, Node> kinds_;
};

// Calls `visit(a, b)` for pairs of values that the node gives one type.
void for_each_tie(const Node& node, const auto& visit) {
  if (node.schema == nullptr) return;
  std::vector<std::pair<std::string_view, ValueId>> seen;
  for (const Side side : {Side::input, Side::output}) {
    const Operands& operands = side == Side::input ? node.inputs : node.outputs;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto variable = node.role == Role::channel ? "V" : type_variable(*node.schema, side, i);
      if (variable.empty() || operands[i].value == kNone) continue;
      const auto first = std::ranges::find(seen, variable, &decltype(seen)::value_type::first);
      if (first == seen.end()) {
        seen.emplace_back(variable, operands[i].value);
      } else {
        visit(first->second, operands[i].value);
      }
    }
  }
}

// Inference stops at an op that it does not know. The ops around one may still tell its types.
void spread_types(const Model& model, Graph& graph) {
  UnionFind same(graph.values.size());
  for (const Node& node : graph.nodes) {
    for_each_tie(node, [&](ValueId a, ValueId b) {
      const std::int32_t first = graph.values[same.find(a)].type;
      const std::int32_t second = graph.values[same.find(b)].type;
      if (first != 0 && second != 0 && first != second) {
        throw InputError(std::format(R"({} is not a valid model: the {} node "{}" mixes {} and {})",
                                     model.name, short_op(node), name_of(graph, node),
                                     element_name(first), element_name(second)));
      }
      same.join(a, b);
      graph.values[same.find(a)].type = std::max(first, second);
    });
  }
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    graph.values[id].type = graph.values[same.find(id)].type;
  }
}

}  // namespace

Graph index(Model& model) {
  Inference inference =
      infer(model, model.strictly_valid ? Rigour::strict : Rigour::without_shapes);
  if (inference.complaint && model.strictly_valid) {
    // Runtimes forgive much that the full checker does not, such as stale shapes.
    model.strictly_valid = false;
    model.warnings.push_back(
        std::format("{} does not pass ONNX's full check: {}", model.name, *inference.complaint));
    inference = infer(model, Rigour::without_shapes);
  }
  if (inference.complaint) {
    throw InputError(std::format("{} is not a valid model: {}", model.name, *inference.complaint));
  }
  Graph graph = Indexer(model, std::move(inference)).run();
  spread_types(model, graph);
  return graph;
}

}  // namespace mezzo::onnx
