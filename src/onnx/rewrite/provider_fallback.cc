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
#include "onnx/plan/sizes.h"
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

// The runtime rewrites that op as a Loop after it has given out the nodes, and then fails.
bool lies_in_sequence_map(const Graph& graph, GraphId id) {
  const Subgraph& inner = graph.graphs[id];
  return inner.owner != nullptr &&
         (inner.owner->op_type() == "SequenceMap" || lies_in_sequence_map(graph, inner.parent));
}

std::vector<Runner> choose_runners(const Graph& graph, const ProviderAbilities& provider,
                                   bool lowered) {
  std::vector<Runner> runners(graph.nodes.size());
  const std::vector<bool> constant = find_constant_nodes(graph);
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (!needs_help(graph, node)) continue;
    if (constant[id] || !provider.computes(signature_of(graph, node)) ||
        lies_in_sequence_map(graph, node.graph)) {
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

// A region costs each run a few microseconds, and ONNX Runtime's time to load them grows with the
// square of their number or worse. So where there are many, those that save less than that go.
void leave_out_small_regions(const Graph& graph, const ProviderAbilities& provider,
                             std::vector<Runner>& runners) {
  constexpr std::size_t kManyRegions = 64;
  constexpr double kWorthRegion = 1 << 17;
  const auto is_taken = [&](NodeId id) {
    return runners[id] == Runner::provider || runners[id] == Runner::fp32_from_rounded;
  };
  const auto ends_regions = [&](const Node& node) {
    return node.role == Role::op && !provider.computes(signature_of(graph, node)) &&
           !in_families(node, "query") && any_operand(graph, node, [](const Value& value) {
             return dtype_of(value.type).has_value();
           });
  };
  const std::vector<double> elements = estimate_elements(graph);
  std::vector<int> regions(graph.nodes.size());
  std::map<int, double> work;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    for (const Operand& input : node.inputs) {
      if (input.value != kNone)
        regions[id] = std::max(regions[id], regions[graph.values[input.value].producer]);
    }
    if (is_taken(id)) {
      work[regions[id]] += estimate_work(graph, node, elements);
    } else if (ends_regions(node)) {
      ++regions[id];
    }
  }
  if (work.size() <= kManyRegions) return;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    if (!is_taken(id) || work[regions[id]] >= kWorthRegion) continue;
    runners[id] = Runner::fp32;
    // The provider would still take a product in fp32 that reads rounded numbers.
    const Value* data = input_of(graph, graph.nodes[id], 0);
    if (data != nullptr && data->consumers.size() == 1 &&
        is_any_of(graph.nodes[data->producer], "Cast"))
      runners[data->producer] = Runner::fp32;
  }
}

template <class Item>
void erase_item(google::protobuf::RepeatedPtrField<Item>& items, const Item* item) {
  items.erase(std::ranges::find(items, item, [](const Item& each) { return &each; }));
}

bool lies_in(const Graph& graph, GraphId inner, GraphId outer) {
  return inner != kNone && (inner == outer || lies_in(graph, graph.graphs[inner].parent, outer));
}

// The subgraphs that read a value, if they are all that does and none lies in another.
std::set<GraphId> inner_homes(const Graph& graph, const Value& value) {
  std::set<GraphId> homes;
  for (const NodeId reader : value.consumers) homes.insert(graph.nodes[reader].graph);
  const auto is_nested = [&](GraphId inner) {
    return std::ranges::any_of(
        homes, [&](GraphId outer) { return lies_in(graph, graph.graphs[inner].parent, outer); });
  };
  return homes.contains(value.graph) || std::ranges::any_of(homes, is_nested) ? std::set<GraphId>()
                                                                              : homes;
}

// The provider packs a weight once only if it sees the numbers, and ONNX Runtime 1.24 does not show
// a subgraph those that an outer graph has in a file. So a product's weight that only subgraphs
// read moves into them. It keeps its name, by which a session's options may replace it.
void move_weights_inward(const Graph& graph, const std::vector<Runner>& runners) {
  const auto packs = [&](NodeId reader) {
    return runners[reader] == Runner::provider && is_product(graph.nodes[reader]);
  };
  for (const Node& weight : graph.nodes) {
    if (weight.role != Role::weight || weight.tensor == nullptr || weight.outputs[0].value == kNone)
      continue;
    const Value& value = graph.values[weight.outputs[0].value];
    const std::set<GraphId> homes = inner_homes(graph, value);
    if (homes.empty() || std::ranges::none_of(value.consumers, packs)) continue;
    for (const GraphId home : homes)
      (*graph.graphs[home].proto->add_initializer() = *weight.tensor).set_name(value.name);
    proto::GraphProto& outer = *graph.graphs[value.graph].proto;
    weight.proto != nullptr ? erase_item(*outer.mutable_node(), weight.proto)
                            : erase_item(*outer.mutable_initializer(), weight.tensor);
  }
}

// A cast that only branches read moves into them. It then runs only if it is needed, and in the
// provider, which reads a decoder's cache where it lies.
void move_casts_inward(const Graph& graph, const std::vector<Runner>& runners) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& cast = graph.nodes[id];
    if (!is_any_of(cast, "Cast") || runners[id] != Runner::as_written ||
        cast.outputs[0].value == kNone)
      continue;
    const Value& value = graph.values[cast.outputs[0].value];
    const std::set<GraphId> homes =
        value.type == TensorProto::BFLOAT16 ? inner_homes(graph, value) : std::set<GraphId>();
    const auto repeats = [&](GraphId home) {
      return graph.graphs[home].loops > graph.graphs[value.graph].loops;
    };
    if (homes.empty() || std::ranges::any_of(homes, repeats) ||
        graph.nodes[input_of(graph, cast, 0)->producer].role != Role::input)
      continue;
    for (const GraphId home : homes) *graph.graphs[home].proto->add_node() = *cast.proto;
    erase_item(*graph.graphs[value.graph].proto->mutable_node(), cast.proto);
  }
}

class Restorer {
 public:
  Restorer(Model& model, const Graph& graph, const std::vector<Runner>& runners)
      : model_(model),
        graph_(graph),
        runners_(runners),
        names_(model),
        written_(graph.values.size()) {}

  void run() && {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (runners_[id] < Runner::fp32) continue;
      const Node& node = graph_.nodes[id];
      widen(model_, *node.proto);
      for (const Operand& input : node.inputs) {
        if (is_narrow(input)) *input.name = widened(input.value, node.graph);
      }
      for (const Operand& output : node.outputs) {
        if (is_narrow(output)) write_wide(output);
      }
    }
    sort_nodes(model_);
  }

 private:
  [[nodiscard]] bool is_narrow(const Operand& operand) const {
    return operand.value != kNone && has_16_bits(graph_.values[operand.value].type);
  }

  // A value is cast where it is read, since it may have moved there, unless a loop would repeat
  // that.
  const std::string& widened(ValueId id, GraphId reader) {
    if (!written_[id].empty()) return written_[id];
    const Value& value = graph_.values[id];
    const bool repeats = graph_.graphs[reader].loops > graph_.graphs[value.graph].loops &&
                         graph_.nodes[value.producer].role != Role::weight;
    const GraphId home = repeats ? value.graph : reader;
    std::string& name = casts_[{id, home}];
    if (name.empty()) {
      name = names_.fresh(value.name + "_widened");
      add_cast(*graph_.graphs[home].proto, value.name, name, TensorProto::FLOAT);
    }
    return name;
  }

  void write_wide(const Operand& output) {
    const Value& value = graph_.values[output.value];
    *output.name = names_.fresh(value.name + "_restored");
    const auto reads_narrow = [&](NodeId id) { return runners_[id] != Runner::fp32; };
    if (std::ranges::any_of(value.consumers, reads_narrow)) {
      add_cast(*graph_.graphs[value.graph].proto, *output.name, value.name, value.type);
    } else {
      written_[output.value] = *output.name;
    }
  }

  Model& model_;
  const Graph& graph_;
  const std::vector<Runner>& runners_;
  Names names_;
  std::vector<std::string>
      written_;  // In fp32 by a restored node, unless a reader sees it rounded.
  std::map<std::pair<ValueId, GraphId>, std::string> casts_;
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

Signature signature_of(const Graph& graph, const Node& node) {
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
  return signature;
}

std::vector<bool> find_constant_nodes(const Graph& graph) {
  std::vector<bool> constant(graph.nodes.size());
  const auto is_constant = [&](const Operand& input) {
    return input.value == kNone || constant[graph.values[input.value].producer];
  };
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    constant[id] = node.role == Role::weight ||
                   (node.role == Role::op && !in_families(node, "random sampling") &&
                    std::ranges::all_of(node.inputs, is_constant));
  }
  return constant;
}

std::set<NodeName> fit_to_provider(Model& model, const ProviderAbilities& provider) {
  normalize(model);
  const Graph graph = simplify_casts(model);
  const bool lowered = opset_of(model) == 22 && std::ranges::any_of(graph.nodes, [](auto& node) {
                         return is_any_of(node, kMissingInOpset22);
                       });
  std::vector<Runner> runners = choose_runners(graph, provider, lowered);
  leave_out_small_regions(graph, provider, runners);
  if (!provider.several_graphs && limit_to_one_graph(graph, runners)) {
    model.warnings.push_back(std::format(
        "{} has bf16 products in several branches or loops, and all but one run in fp32; with ONNX "
        "Runtime 1.24.4 or later all run in bf16",
        model.name));
  }
  std::set<NodeName> restored;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (runners[id] == Runner::fp32)
      restored.emplace(graph.graphs[node.graph].path, name_of(graph, node));
  }
  if (provider.has_weights_in_a_file) move_weights_inward(graph, runners);
  move_casts_inward(graph, runners);
  Restorer(model, graph, runners).run();
  if (lowered) set_opset(model.proto(), "", 21);
  return restored;
}

}  // namespace mezzo::onnx
