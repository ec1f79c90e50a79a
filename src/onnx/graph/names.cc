#include "onnx/graph/names.h"

#include <absl/container/flat_hash_set.h>
#include <algorithm>
#include <format>

#include "onnx/io/proto.h"

namespace mezzo::onnx {

namespace {

// Calls `visit` with each place where the graph itself defines a name.
void for_each_definition(proto::GraphProto& graph, const auto& visit) {
  for (auto& input : *graph.mutable_input()) visit(*input.mutable_name());
  for (auto& dense : *graph.mutable_initializer()) visit(*dense.mutable_name());
  for (auto& sparse : *graph.mutable_sparse_initializer())
    visit(*sparse.mutable_values()->mutable_name());
  for (proto::NodeProto& node : *graph.mutable_node())
    std::ranges::for_each(*node.mutable_output(), visit);
}

// `known` has each name of the graphs around, and what it is now called.
void rename_within(proto::GraphProto& graph, absl::flat_hash_map<std::string, std::string>& known,
                   Names& names) {
  std::vector<std::pair<std::string, std::string>> hidden;  // With an empty name if none was.
  absl::flat_hash_set<std::string> own;
  for_each_definition(graph, [&](std::string& name) {
    if (name.empty()) return;
    if (own.insert(name).second) {
      std::string& called = known[name];
      hidden.emplace_back(name, called);
      called = called.empty() ? name : names.fresh(name);
    }
    name = known[name];
  });
  const auto respell = [&](std::string& name) {
    if (const auto found = known.find(name); found != known.end()) name = found->second;
  };
  for (auto* values : {graph.mutable_output(), graph.mutable_value_info()}) {
    for (proto::ValueInfoProto& value : *values) respell(*value.mutable_name());
  }
  for (proto::NodeProto& node : *graph.mutable_node()) {
    std::ranges::for_each(*node.mutable_input(), respell);
    for_each_subgraph(node,
                      [&](proto::GraphProto& inner, auto&) { rename_within(inner, known, names); });
  }
  for (auto& [name, before] : hidden) {
    if (before.empty()) {
      known.erase(name);
    } else {
      known[name] = std::move(before);
    }
  }
}

}  // namespace

void rename_shadowing_values(Model& model) {
  int graphs = 0;
  for_each_graph(*model.proto().mutable_graph(), [&](const proto::GraphProto&) { ++graphs; });
  if (graphs == 1) return;
  Names names(model);
  absl::flat_hash_map<std::string, std::string> known;
  rename_within(*model.proto().mutable_graph(), known, names);
}

Names::Names(Model& model) {
  const auto take = [&](const std::string& name) { taken_.try_emplace(name, 1); };
  taken_.reserve(4 * static_cast<std::size_t>(model.proto().graph().node_size()));
  for_each_graph(*model.proto().mutable_graph(), [&](const proto::GraphProto& graph) {
    for (const auto& input : graph.input()) take(input.name());
    for (const auto& declared : graph.value_info()) take(declared.name());
    for (const auto& dense : graph.initializer()) take(dense.name());
    for (const auto& sparse : graph.sparse_initializer()) take(sparse.values().name());
    for (const proto::NodeProto& node : graph.node()) {
      take(node.name());
      for (const std::string& output : node.output()) take(output);
    }
  });
}

std::string Names::fresh(const std::string& wish) {
  if (taken_.try_emplace(wish, 1).second) return wish;
  while (true) {
    std::string name = std::format("{}_{}", wish, ++taken_[wish]);
    if (taken_.try_emplace(name, 1).second) return name;
  }
}

}  // namespace mezzo::onnx
