#include "onnx/graph/order.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <format>

#include "mezzo/error.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<proto::NodeProto>;
using Mentions = std::vector<std::string_view>;

// For each node, the nodes that it needs, in one array.
struct Needs {
  std::vector<int> starts = {0};
  std::vector<int> nodes;
};

void reorder(const Model& model, Nodes& nodes, const Needs& needs) {
  enum class State : std::uint8_t { waiting, open, placed };
  std::vector<State> states(nodes.size());
  std::vector<int> next(needs.starts);
  std::vector<proto::NodeProto*> order;
  std::vector<int> stack;
  for (int root = 0; root < nodes.size(); ++root) {
    if (states[root] == State::waiting) stack.push_back(root);
    while (!stack.empty()) {
      const int node = stack.back();
      states[node] = State::open;
      if (next[node] == needs.starts[node + 1]) {
        states[node] = State::placed;
        order.push_back(&nodes[node]);
        stack.pop_back();
        continue;
      }
      const int needed = needs.nodes[next[node]++];
      if (states[needed] == State::open) {
        throw InputError(std::format(
            R"({} is not a valid model: it has a cycle, in which "{}" needs its own result)",
            model.name, name_of(nodes[needed])));
      }
      if (states[needed] == State::waiting) stack.push_back(needed);
    }
  }
  std::ranges::copy(order, nodes.pointer_begin());
}

Mentions sort_graph(const Model& model, proto::GraphProto& graph);

// Returns the names that the nodes, or `results`, read and no node writes.
Mentions sort_list(const Model& model, Nodes& nodes, const Mentions& results = {}) {
  absl::flat_hash_map<std::string_view, int> producers;
  producers.reserve(nodes.size());
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].output()) producers.emplace(name, i);
  }
  producers.erase("");
  Mentions free;
  Needs needs;
  const auto need = [&](std::string_view name) {
    if (const auto found = producers.find(name); found != producers.end()) {
      needs.nodes.push_back(found->second);
    } else {
      free.push_back(name);
    }
  };
  for (proto::NodeProto& node : nodes) {
    std::ranges::for_each(node.input(), need);
    for_each_subgraph(node, [&](proto::GraphProto& inner, auto&) {
      std::ranges::for_each(sort_graph(model, inner), need);
    });
    needs.starts.push_back(static_cast<int>(needs.nodes.size()));
  }
  std::ranges::for_each(results, need);
  reorder(model, nodes, needs);
  return free;
}

// Returns the names that it takes from the graphs around it.
Mentions sort_graph(const Model& model, proto::GraphProto& graph) {
  Mentions results;
  for (const auto& output : graph.output()) results.emplace_back(output.name());
  Mentions free = sort_list(model, *graph.mutable_node(), results);
  absl::flat_hash_set<std::string_view> known;
  for (const auto& input : graph.input()) known.insert(input.name());
  for (const auto& dense : graph.initializer()) known.insert(dense.name());
  for (const auto& sparse : graph.sparse_initializer()) known.insert(sparse.values().name());
  std::erase_if(free, [&](std::string_view name) { return !known.insert(name).second; });
  return free;
}

}  // namespace

void sort_nodes(Model& model) { sort_list(model, *model.proto().mutable_graph()->mutable_node()); }

}  // namespace mezzo::onnx
