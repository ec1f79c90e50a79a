#include "onnx/rewrite/emulate.h"

#include "onnx/graph/names.h"
#include "onnx/graph/order.h"
#include "onnx/io/elements.h"
#include "onnx/io/proto.h"
#include "onnx/io/weights.h"
#include "onnx/rewrite/restore.h"

namespace mezzo::onnx {
namespace {

using proto::AttributeProto;

proto::NodeProto& add_op(proto::GraphProto& graph, const char* op, const std::string& from,
                         const std::string& to, std::size_t site) {
  proto::NodeProto& node = *graph.add_node();
  node.set_domain(kEmulationDomain);
  node.set_op_type(op);
  node.add_input(from);
  node.add_output(to);
  reset_attribute(node, kSiteAttribute, AttributeProto::INT).set_i(static_cast<std::int64_t>(site));
  return node;
}

// It reads the node's result, which keeps its name, and takes its place before the probe.
void add_sum(const Graph& graph, const Node& node, std::size_t site, proto::NodeProto& probe,
             Names& names) {
  const std::string summed = names.fresh(probe.input(0) + "_summed");
  proto::NodeProto& sum =
      add_op(*graph.graphs[node.graph].proto, kSumOp, probe.input(0), summed, site);
  probe.set_input(0, summed);
  while (std::cmp_less(sum.input_size(), kSumInputs)) sum.add_input();
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const Value* input = input_of(graph, node, i);
    if (input == nullptr) continue;
    sum.set_input(static_cast<int>(is_floating(input->type) ? i + 1 : kSumInputs - 1),
                  *node.inputs[i].name);
  }
}

// The runtime cannot infer through a probe, and expands some ops by their inputs' shapes.
void declare(proto::GraphProto& graph, const std::string& name, const Value& value) {
  proto::ValueInfoProto& declaration = *graph.add_value_info();
  declaration.set_name(name);
  auto& type = *declaration.mutable_type()->mutable_tensor_type();
  type.set_elem_type(proto::TensorProto::FLOAT);
  if (!value.shape) return;
  auto& shape = *type.mutable_shape();
  for (const std::int64_t size : *value.shape) {
    auto& dimension = *shape.add_dim();
    if (size >= 0) dimension.set_dim_value(size);
  }
}

void add_visit_probe(proto::GraphProto& graph, Names& names, std::size_t point) {
  proto::TensorProto& nothing = *graph.add_initializer();
  nothing.set_name(names.fresh("visit"));
  nothing.set_data_type(proto::TensorProto::FLOAT);
  nothing.add_float_data(0);
  add_op(graph, kProbeOp, nothing.name(), names.fresh("visit"), point);
}

}  // namespace

void seed_random_ops(const Graph& graph) {
  int seed = 0;
  for (const Node& node : graph.nodes) {
    const bool drops = is_any_of(node, "Dropout") && node.inputs.size() > 2;
    if (!drops && !in_families(node, "random sampling")) continue;
    ++seed;
    if (find_attribute(*node.proto, "seed") != nullptr) continue;
    if (drops) {
      reset_attribute(*node.proto, "seed", AttributeProto::INT).set_i(seed);
    } else {
      reset_attribute(*node.proto, "seed", AttributeProto::FLOAT).set_f(static_cast<float>(seed));
    }
  }
}

Sites emulate(Model& model, const Graph& graph, std::vector<SumSite> sums) {
  widen(model);
  seed_random_ops(graph);
  Names names(model);
  const bool scans = std::ranges::any_of(graph.nodes, [](auto& n) { return is_any_of(n, "Scan"); });
  std::vector<ProbeSite> points;
  std::vector<proto::NodeProto*> probes(graph.values.size());
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Value& value = graph.values[id];
    const auto dtype = dtype_of(value.type);
    if (!dtype || value.container != Container::tensor ||
        graph.nodes[value.producer].role == Role::weight)
      continue;
    proto::GraphProto& owner = *graph.graphs[value.graph].proto;
    probes[id] =
        &add_op(owner, kProbeOp, value.name, names.fresh(value.name + "_probed"), points.size());
    declare(owner, probes[id]->output(0), value);
    if (scans && !value.shape) {
      probes[id]->set_op_type(kShapedProbeOp);
      probes[id]->add_input(value.name);
    }
    points.push_back({.value = id,
                      .graph = value.graph,
                      .dtype = *dtype,
                      .open = value.shape && std::ranges::count(*value.shape, -1) > 0});
  }
  for (const Node& node : graph.nodes) {
    for (const Operand& input : node.inputs) {
      if (input.value != kNone && probes[input.value] != nullptr && !is_any_of(node, "BitCast"))
        *input.name = probes[input.value]->output(0);
    }
  }
  for (std::size_t site = 0; site < sums.size(); ++site) {
    const Node& node = *sums[site].node;
    add_sum(graph, node, site, *probes[node.outputs[0].value], names);
  }
  for (GraphId id = 1; id < std::ssize(graph.graphs); ++id) {
    add_visit_probe(*graph.graphs[id].proto, names, points.size());
    points.push_back({.graph = id});
  }
  set_opset(model.proto(), kEmulationDomain, 1);
  // ONNX Runtime lacks some ops in opset 22, which added only bf16 and a rule for `ceil_mode`.
  const auto ceils = [](const Node& node) { return number_of(node, "ceil_mode").value_or(0) != 0; };
  if (opset_of(model) == 22 && std::ranges::none_of(graph.nodes, ceils))
    set_opset(model.proto(), "", 21);
  sort_nodes(model);
  return {.probes = std::move(points), .sums = std::move(sums)};
}

Model empty_sequence_model(std::int32_t element) {
  Model model;
  model.proto().set_ir_version(7);
  set_opset(model.proto(), "", 13);
  proto::GraphProto& graph = *model.proto().mutable_graph();
  proto::NodeProto& node = *graph.add_node();
  node.set_op_type("SequenceEmpty");
  node.add_output("empty");
  reset_attribute(node, "dtype", AttributeProto::INT).set_i(element);
  graph.add_output()->set_name("empty");
  return model;
}

}  // namespace mezzo::onnx
