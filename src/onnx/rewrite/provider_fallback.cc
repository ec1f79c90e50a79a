#include "onnx/rewrite/provider_fallback.h"

#include <algorithm>
#include <format>
#include <map>
#include <set>

#include "onnx/graph/casts.h"
#include "onnx/graph/names.h"
#include "onnx/graph/order.h"
#include "onnx/graph/prepare.h"
#include "onnx/io/proto.h"
#include "onnx/io/weights.h"
#include "onnx/plan/targets.h"
#include "onnx/rewrite/restore.h"

namespace mezzo::onnx {
namespace {

using proto::TensorProto;

// Note [Opset 22]
// It added bf16 to some ops, so the converter raises models to it. ONNX Runtime 1.24 has these only
// up to opset 21, and a model with one of them goes back to that.
constexpr Words kMissingInOpset22 =
    "Bernoulli DeformConv GlobalLpPool LpNormalization MaxRoiPool Multinomial RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike RoiAlign";
// Then these have to be fp32. The provider still takes a Conv that reads rounded numbers.
constexpr Words kBf16FromOpset22 =
    "AveragePool Conv ConvTranspose Cos Elu GRU GlobalAveragePool GlobalMaxPool HardSigmoid "
    "HardSwish "
    "InstanceNormalization LSTM MaxPool Mish RNN Sin Softplus";

enum class Runner : std::uint8_t { as_written, provider, fp32, fp32_from_rounded };

bool any_operand(const Graph& graph, const Node& node, const auto& test) {
  const auto holds = [&](const Operand& operand) {
    return operand.value != kNone && test(graph.values[operand.value]);
  };
  return std::ranges::any_of(node.inputs, holds) || std::ranges::any_of(node.outputs, holds);
}

// The op of another domain comes with its own kernels, and containers hold any type.
bool needs_help(const Graph& graph, const Node& node) {
  const auto is_bf16 = [](const Value& value) { return value.type == TensorProto::BFLOAT16; };
  const auto is_container = [](const Value& value) { return value.container != Container::tensor; };
  return node.role == Role::op && any_operand(graph, node, is_bf16) &&
         !any_operand(graph, node, is_container) &&
         (node.proto->domain().empty() || node.proto->domain() == "com.microsoft") &&
         !is_any_of(node, "BitCast") &&
         support_of(Target::cpu, graph, node, Dtype::bf16) != Support::runs;
}

Attributes::Value value_of(const proto::AttributeProto& attribute) {
  switch (attribute.type()) {
    case proto::AttributeProto::INT:
      return attribute.i();
    case proto::AttributeProto::FLOAT:
      return attribute.f();
    case proto::AttributeProto::STRING:
      return attribute.s();
    case proto::AttributeProto::INTS:
      return Attributes::List(attribute.ints().begin(), attribute.ints().end());
    case proto::AttributeProto::STRINGS: {
      std::string text;
      for (const std::string& word : attribute.strings()) text += (text.empty() ? "" : " ") + word;
      return text;
    }
    default:
      return {};
  }
}

bool takes(const ProviderAbilities& provider, const Graph& graph, const Node& node) {
  const auto types_of = [&](const std::vector<Operand>& operands) {
    Signature::Types types;
    for (const Operand& each : operands)
      types.push_back(each.value == kNone ? Signature::kLeftOut : graph.values[each.value].type);
    return types;
  };
  Signature signature = {.op = std::string(short_op(node)),
                         .inputs = types_of(node.inputs),
                         .outputs = types_of(node.outputs)};
  for (const auto& attribute : node.proto->attribute())
    signature.attributes.values[attribute.name()] = value_of(attribute);
  return provider.computes(signature);
}

// The runtime rewrites that op as a Loop after it has given out the nodes, and then fails.
bool lies_in_sequence_map(const Graph& graph, GraphId id) {
  const Subgraph& inner = graph.graphs[id];
  return inner.owner != nullptr &&
         (inner.owner->op_type() == "SequenceMap" || lies_in_sequence_map(graph, inner.parent));
}

// What follows from constants alone is left to the runtime, which folds it in fp32.
std::vector<Runner> choose_runners(const Graph& graph, const ProviderAbilities& provider,
                                   bool lowered) {
  std::vector<Runner> runners(graph.nodes.size());
  std::vector<bool> constant(graph.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    const auto is_constant = [&](const Operand& input) {
      return input.value == kNone || constant[graph.values[input.value].producer];
    };
    constant[id] = node.role == Role::weight ||
                   (node.role == Role::op && !in_families(node, "random sampling") &&
                    std::ranges::all_of(node.inputs, is_constant));
    if (!needs_help(graph, node)) continue;
    if (constant[id] || !takes(provider, graph, node) || lies_in_sequence_map(graph, node.graph)) {
      runners[id] = Runner::fp32;
    } else {
      const bool too_new = lowered && is_any_of(node, kBf16FromOpset22);
      runners[id] = too_new ? Runner::fp32_from_rounded : Runner::provider;
    }
  }
  return runners;
}

// Keeps the provider for the graph whose products have the most weights. False if that is all.
bool limit_to_one_graph(const Graph& graph, std::vector<Runner>& runners) {
  std::vector<double> weights(graph.graphs.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (runners[id] != Runner::provider) continue;
    double count = 1;
    const Value* weight = is_product(node) ? input_of(graph, node, 1) : nullptr;
    for (const std::int64_t size : weight != nullptr ? weight->shape.value_or(Shape()) : Shape()) {
      count *= static_cast<double>(std::max<std::int64_t>(size, 1));
    }
    weights[node.graph] += count * (graph.graphs[node.graph].loops > 0 ? 16 : 1);
  }
  const auto heaviest = std::ranges::max_element(weights) - weights.begin();
  bool loses_products = false;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    if (runners[id] != Runner::provider || graph.nodes[id].graph == heaviest) continue;
    runners[id] = Runner::fp32;
    loses_products |= is_product(graph.nodes[id]);
  }
  return loses_products;
}

template <class Item>
void erase_item(google::protobuf::RepeatedPtrField<Item>& items, const Item* item) {
  items.erase(std::ranges::find(items, item, [](const Item& each) { return &each; }));
}

// The provider packs a weight once only if it sees the numbers, and the runtime does not show a
// subgraph those that an outer graph has in a file. So each subgraph gets its products' weights.
void move_weights_inward(Model& model, const Graph& graph, const std::vector<Runner>& runners) {
  Names names(model);
  for (const Node& weight : graph.nodes) {
    if (weight.role != Role::weight || weight.tensor == nullptr) continue;
    const ValueId id = weight.outputs[0].value;
    if (id == kNone) continue;
    const Value& value = graph.values[id];
    std::map<GraphId, std::string> copies;
    std::set<NodeId> moved;
    for (const NodeId reader : value.consumers) {
      const Node& node = graph.nodes[reader];
      if (runners[reader] != Runner::provider || node.graph == value.graph || !is_product(node) ||
          node.inputs[1].value != id) {
        continue;
      }
      if (!copies.contains(node.graph)) {
        TensorProto& copy = *graph.graphs[node.graph].proto->add_initializer() = *weight.tensor;
        copy.set_name(copies[node.graph] = names.fresh(value.name + "_inside"));
      }
      *node.inputs[1].name = copies[node.graph];
      moved.insert(reader);
    }
    if (moved.empty() || moved.size() < value.consumers.size()) continue;
    proto::GraphProto& outer = *graph.graphs[value.graph].proto;
    weight.proto != nullptr ? erase_item(*outer.mutable_node(), weight.proto)
                            : erase_item(*outer.mutable_initializer(), weight.tensor);
  }
}

class Restorer {
 public:
  Restorer(Model& model, const Graph& graph, const std::vector<Runner>& runners)
      : model_(model),
        graph_(graph),
        runners_(runners),
        names_(model),
        wide_(graph.values.size()) {}

  void run() && {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (runners_[id] < Runner::fp32) continue;
      const Node& node = graph_.nodes[id];
      widen(model_, *node.proto);
      for (const Operand& input : node.inputs) {
        if (is_narrow(input)) *input.name = widened(input.value);
      }
      for (const Operand& output : node.outputs) {
        if (is_narrow(output)) write_wide(output);
      }
    }
    sort_nodes(model_);
  }

 private:
  struct WideNames {
    std::string written;  // By a restored node, unless any reader sees it rounded.
    std::string cast;
  };

  [[nodiscard]] bool is_narrow(const Operand& operand) const {
    return operand.value != kNone && has_16_bits(graph_.values[operand.value].type);
  }

  void cast(const Value& value, const std::string& from, const std::string& to, std::int32_t type) {
    add_cast(*graph_.graphs[value.graph].proto, from, to, type);
  }

  const std::string& widened(ValueId id) {
    WideNames& names = wide_[id];
    if (!names.written.empty()) return names.written;
    if (names.cast.empty()) {
      const Value& value = graph_.values[id];
      names.cast = names_.fresh(value.name + "_widened");
      cast(value, value.name, names.cast, TensorProto::FLOAT);
    }
    return names.cast;
  }

  void write_wide(const Operand& output) {
    const Value& value = graph_.values[output.value];
    *output.name = names_.fresh(value.name + "_restored");
    const auto reads_narrow = [&](NodeId id) { return runners_[id] != Runner::fp32; };
    if (std::ranges::any_of(value.consumers, reads_narrow)) {
      cast(value, *output.name, value.name, value.type);
    } else {
      wide_[output.value].written = *output.name;
    }
  }

  Model& model_;
  const Graph& graph_;
  const std::vector<Runner>& runners_;
  Names names_;
  std::vector<WideNames> wide_;
};

bool makes_bf16(const proto::AttributeProto& attribute);

bool any_makes_bf16(const auto& nodes) {
  return std::ranges::any_of(nodes, [](const proto::NodeProto& node) {
    return std::ranges::any_of(node.attribute(), makes_bf16);
  });
}

bool has_bf16(const proto::GraphProto& graph) {
  const auto declares = [](const proto::ValueInfoProto& value) {
    return element_type(value.type()) == TensorProto::BFLOAT16;
  };
  return std::ranges::any_of(graph.input(), declares) || any_makes_bf16(graph.node()) ||
         std::ranges::count(graph.initializer(), TensorProto::BFLOAT16, &TensorProto::data_type) >
             0;
}

bool makes_bf16(const proto::AttributeProto& attribute) {
  return (names_a_type(attribute.name()) && attribute.i() == TensorProto::BFLOAT16) ||
         attribute.t().data_type() == TensorProto::BFLOAT16 ||
         (attribute.has_g() && has_bf16(attribute.g()));
}

}  // namespace

bool has_bf16(const Model& model) {
  return has_bf16(model.proto().graph()) ||
         std::ranges::any_of(model.proto().functions(),
                             [](const auto& function) { return any_makes_bf16(function.node()); });
}

void fit_to_provider(Model& model, const ProviderAbilities& provider) {
  normalize(model);
  const Graph graph = simplify_casts(model);
  const bool lowered = opset_of(model) == 22 && std::ranges::any_of(graph.nodes, [](auto& node) {
                         return is_any_of(node, kMissingInOpset22);
                       });
  std::vector<Runner> runners = choose_runners(graph, provider, lowered);
  if (!provider.several_graphs && limit_to_one_graph(graph, runners)) {
    model.warnings.push_back(std::format(
        "{} has bf16 products in several branches or loops, and all but one run in fp32; with ONNX "
        "Runtime 1.24.4 or later all run in bf16",
        model.name));
  }
  move_weights_inward(model, graph, runners);
  Restorer(model, graph, runners).run();
  if (lowered) set_opset(model.proto(), "", 21);
}

}  // namespace mezzo::onnx
