#include "onnx/graph/names.h"

#include <format>

#include "onnx/io/proto.h"

namespace mezzo::onnx {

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
