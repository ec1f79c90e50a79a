// ONNX's own inliner loses the names of calls, which scopes need, and the defaults of attributes.

#include "onnx/graph/functions.h"

#include <format>
#include <map>
#include <tuple>

#include "mezzo/error.h"
#include "onnx/graph/names.h"
#include "onnx/graph/schemas.h"
#include "onnx/io/proto.h"
#include "onnx/io/wire.h"

namespace mezzo::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<proto::NodeProto>;
using Renames = std::map<std::string, std::string>;

constexpr double kMostNodes = 5e6;

// Turns copies of a function's nodes into those of one call.
class Call {
 public:
  Call(const proto::NodeProto& call, const proto::FunctionProto& function, Names& names)
      : call_(call), function_(function), names_(names) {}

  void expand(Nodes& nodes, proto::GraphProto& graph) {
    Renames renames = {{"", ""}};
    for (int i = 0; i < function_.input_size(); ++i) {
      renames[function_.input(i)] = i < call_.input_size() ? call_.input(i) : "";
    }
    for (int i = 0; i < std::min(function_.output_size(), call_.output_size()); ++i) {
      if (call_.output(i).empty()) continue;
      const auto [earlier, fresh] = renames.emplace(function_.output(i), call_.output(i));
      if (fresh) continue;
      // It is an input, or another output.
      proto::NodeProto& copy = *nodes.Add();
      copy.set_op_type("Identity");
      copy.add_input(earlier->second);
      copy.add_output(call_.output(i));
    }
    for (const proto::ValueInfoProto& declared : function_.value_info()) {
      if (renames.contains(declared.name())) continue;
      rename(*(*graph.add_value_info() = declared).mutable_name(), renames);
    }
    for (const proto::NodeProto& node : function_.node()) bind(*nodes.Add() = node, renames);
  }

 private:
  void rename(std::string& name, Renames& renames) {
    const auto [entry, fresh] = renames.try_emplace(name);
    if (fresh) entry->second = names_.fresh(name_of(call_) + "/" + name);
    name = entry->second;
  }

  [[nodiscard]] const proto::AttributeProto* argument(const std::string& name) const {
    if (const auto* given = find_attribute(call_, name)) return given;
    const auto& defaults = function_.attribute_proto();
    const auto found = std::ranges::find(defaults, name, &proto::AttributeProto::name);
    return found == defaults.end() ? nullptr : &*found;
  }

  void bind(proto::NodeProto& node, Renames& renames) {
    node.set_name(name_of(call_) + "/" + name_of(node));
    if (node.metadata_props().empty()) *node.mutable_metadata_props() = call_.metadata_props();
    for (std::string& name : *node.mutable_input()) rename(name, renames);
    for_each_subgraph(node, [&](proto::GraphProto& graph, auto&) { bind(graph, renames); });
    for (std::string& name : *node.mutable_output()) rename(name, renames);
    for (int i = node.attribute_size() - 1; i >= 0; --i) {
      proto::AttributeProto& attribute = *node.mutable_attribute(i);
      if (attribute.ref_attr_name().empty()) continue;
      if (const proto::AttributeProto* value = argument(attribute.ref_attr_name())) {
        const std::string name = attribute.name();
        (attribute = *value).set_name(name);
      } else {
        node.mutable_attribute()->DeleteSubrange(i, 1);
      }
    }
  }

  void bind(proto::GraphProto& graph, Renames renames) {
    const auto shadow = [&](std::string& name) {
      if (!name.empty()) renames.erase(name);
      rename(name, renames);
    };
    for (auto& input : *graph.mutable_input()) shadow(*input.mutable_name());
    for (auto& dense : *graph.mutable_initializer()) shadow(*dense.mutable_name());
    for (auto& sparse : *graph.mutable_sparse_initializer())
      shadow(*sparse.mutable_values()->mutable_name());
    // A branch may have a value with the name of a result that comes after it.
    for (const proto::NodeProto& node : graph.node()) {
      for (std::string name : node.output()) shadow(name);
    }
    for (proto::NodeProto& node : *graph.mutable_node()) bind(node, renames);
    for (auto& output : *graph.mutable_output()) rename(*output.mutable_name(), renames);
    for (auto& declared : *graph.mutable_value_info()) rename(*declared.mutable_name(), renames);
  }

  const proto::NodeProto& call_;
  const proto::FunctionProto& function_;
  Names& names_;
};

class Inliner {
 public:
  explicit Inliner(Model& model) : model_(model), names_(model) {
    for (proto::FunctionProto& function : *model.proto().mutable_functions()) {
      functions_[{function.domain(), function.name(), function.overload()}].proto = &function;
      for (const auto& opset : function.opset_import()) {
        if (opset_of(model.proto(), opset.domain()) != 0) continue;
        set_opset(model.proto(), opset.domain(), static_cast<int>(opset.version()));
      }
    }
  }

  void run() {
    proto::GraphProto& graph = *model_.proto().mutable_graph();
    if (count(*graph.mutable_node(), nullptr, 0) > kMostNodes) {
      throw InputError(std::format(
          "the functions of {} expand to more than {:.0f} nodes, which is mezzo's limit",
          model_.name, kMostNodes));
    }
    expand(graph, 0);
    model_.proto().clear_functions();
  }

 private:
  struct Function {
    proto::FunctionProto* proto = nullptr;
    std::optional<double> nodes;
  };

  Function* callee(const proto::NodeProto& node) {
    const auto found = functions_.find({node.domain(), node.op_type(), node.overload()});
    return found == functions_.end() ? nullptr : &found->second;
  }

  void require_depth(int depth) const {
    if (depth <= kDeepestNesting) return;
    throw InputError(
        std::format("{} has a function that calls itself, or nests calls more than {} deep, which "
                    "is mezzo's limit",
                    model_.name, kDeepestNesting));
  }

  // As ONNX's checker does.
  void require_same_op(const proto::NodeProto& node, const proto::FunctionProto& function) const {
    const int outer = opset_of(model_.proto(), node.domain());
    for (const auto& opset : function.opset_import()) {
      const auto inner = static_cast<int>(opset.version());
      if (opset.domain() != node.domain() ||
          find_schema(node.op_type(), node.domain(), inner) ==
              find_schema(node.op_type(), node.domain(), outer)) {
        continue;
      }
      throw InputError(std::format(
          R"({}: the function "{}" has opset {}, in which {} is not the op of the model's {}; export both for one opset)",
          model_.name, function.name(), inner, node.op_type(), outer));
    }
  }

  // Finds out what inlining would make, before it takes the memory for that.
  double count(Nodes& nodes, const proto::FunctionProto* within, int depth) {
    require_depth(depth);
    double total = nodes.size();
    for (proto::NodeProto& node : nodes) {
      if (within != nullptr) require_same_op(node, *within);
      for_each_subgraph(node, [&](proto::GraphProto& graph, auto&) {
        total += count(*graph.mutable_node(), within, depth + 1);
      });
      Function* function = callee(node);
      if (function == nullptr) continue;
      if (!function->nodes)
        function->nodes = count(*function->proto->mutable_node(), function->proto, depth + 1);
      total += *function->nodes;
    }
    return total;
  }

  void expand(proto::GraphProto& graph, int depth) {
    Nodes nodes = graph.node();
    graph.clear_node();
    append(nodes, graph, depth);
  }

  void append(Nodes& nodes, proto::GraphProto& graph, int depth) {
    require_depth(depth);
    for (proto::NodeProto& node : nodes) {
      if (const Function* function = callee(node)) {
        Nodes body;
        Call(node, *function->proto, names_).expand(body, graph);
        append(body, graph, depth + 1);
      } else {
        for_each_subgraph(*graph.add_node() = std::move(node),
                          [&](proto::GraphProto& inner, auto&) { expand(inner, depth + 1); });
      }
    }
  }

  Model& model_;
  Names names_;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, Function> functions_;
};

}  // namespace

void inline_functions(Model& model) {
  if (!model.proto().functions().empty()) Inliner(model).run();
}

}  // namespace mezzo::onnx
