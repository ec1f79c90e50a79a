#include "tune/search/node_names.h"

#include <format>
#include <unordered_set>

#include "report/figures.h"
#include "report/printable.h"

namespace mezzo::onnx {

std::vector<std::string> distinct_names(const Graph& graph) {
  std::vector<std::string> names(graph.nodes.size());
  std::unordered_set<std::string> taken;
  for (std::size_t id = 0; id < names.size(); ++id) {
    const Node& node = graph.nodes[id];
    if (node.proto == nullptr) continue;
    const std::string& path = graph.graphs[node.graph].path;
    const std::string own =
        report::printable(path + (path.empty() ? "" : "/") + name_of(graph, node));
    names[id] = own;
    for (int i = 2; !taken.insert(names[id]).second; ++i) names[id] = std::format("{} #{}", own, i);
  }
  return names;
}

Pins pins_of(const Policy& policy, const Graph& graph, std::vector<std::string>& warnings) {
  NodeTypes unmatched = policy.changes()->nodes;
  if (unmatched.empty()) return {};
  Pins pins;
  const std::vector<std::string> names = distinct_names(graph);
  for (NodeId id = 0; id < std::ssize(names); ++id) {
    if (const auto entry = unmatched.extract(names[id]))
      add_pin(pins, id, {.type = entry.mapped(), .reason = "the policy's [nodes] lists it"});
  }
  if (!unmatched.empty()) {
    warnings.push_back(std::format(
        R"(the policy's [nodes] lists {} that the model lacks, such as "{}"; it may have been )"
        "saved for another export",
        report::counted(std::ssize(unmatched), "node"), unmatched.begin()->first));
  }
  return pins;
}

Policy with_pins(const Policy& policy, const Graph& graph, const Pins& pins) {
  if (pins.empty()) return policy;
  const std::vector<std::string> names = distinct_names(graph);
  NodeTypes nodes = policy.changes()->nodes;
  for (const auto& [id, pin] : pins) nodes[names[id]] = pin.type;
  return Policy::parse(toml_with_nodes(*policy.changes(), nodes));
}

}  // namespace mezzo::onnx
