#include "onnx/graph/casts.h"

#include <unordered_set>

#include "onnx/io/proto.h"
#include "onnx/io/weights.h"

namespace mezzo::onnx {
namespace {

void turn_into_cast(Node& like, std::int32_t type) {
  like.inputs.pop_back();
  like.proto->set_op_type("Cast");
  like.proto->mutable_input()->RemoveLast();
  reset_attribute(*like.proto, "to", proto::AttributeProto::INT).set_i(type);
}

class CastDropper {
 public:
  explicit CastDropper(Graph& graph)
      : graph_(graph), sources_(graph.values.size()), exported_(graph.values.size()) {
    for (ValueId id = 0; id < std::ssize(sources_); ++id) sources_[id] = id;
    for (const Node& node : graph.nodes) {
      for (const Operand& input : node.inputs) {
        if (input.declaration != nullptr) exported_[input.value] = true;
      }
    }
  }

  // A graph's output has to come from a node of that graph, and the model's keeps its name too.
  void drop(const Node& cast) {
    const ValueId to = cast.outputs[0].value;
    const ValueId from = sources_[cast.inputs[0].value];
    Value& source = graph_.values[from];
    const Value& result = graph_.values[to];
    const Node& producer = graph_.nodes[source.producer];
    const bool renamable = producer.role == Role::op && !exported_[from] && !result.ambiguous &&
                           source.graph == result.graph;
    if (source.ambiguous || (exported_[to] && !renamable)) {
      cast.proto->set_op_type("Identity");
      cast.proto->clear_attribute();
      return;
    }
    const bool renames = exported_[to] && result.graph == 0;
    if (renames) source.name = result.name;
    if (exported_[to]) exported_[from] = true;
    const Value& gone = renames ? source : result;
    dropped_.insert(gone.declarations.begin(), gone.declarations.end());
    dropped_.insert(cast.proto);
    sources_[to] = from;
  }

  void finish() {
    for (const Node& node : graph_.nodes) {
      for (const auto* operands : {&node.inputs, &node.outputs}) {
        for (const Operand& operand : *operands) {
          if (operand.value != kNone) *operand.name = graph_.values[sources_[operand.value]].name;
        }
      }
    }
    for (const Subgraph& graph : graph_.graphs) {
      erase_dropped(*graph.proto->mutable_node());
      erase_dropped(*graph.proto->mutable_value_info());
    }
  }

 private:
  // Moves pointers, so that the messages keep their addresses until all are done.
  void erase_dropped(auto& messages) const {
    const auto end = std::stable_partition(messages.pointer_begin(), messages.pointer_end(),
                                           [&](auto* kept) { return !dropped_.contains(kept); });
    const int kept = static_cast<int>(end - messages.pointer_begin());
    messages.DeleteSubrange(kept, messages.size() - kept);
  }

  Graph& graph_;
  std::vector<ValueId> sources_;
  std::vector<bool> exported_;
  std::unordered_set<const void*> dropped_;
};

}  // namespace

Graph simplify_casts(Model& model) {
  Graph graph = index(model);
  std::vector<const Node*> idle;
  std::vector<Node*> likes;
  for (Node& node : graph.nodes) {
    if (!is_any_of(node, "Cast CastLike") || node.outputs[0].value == kNone) continue;
    const std::int32_t type = graph.values[node.outputs[0].value].type;
    if (!dtype_of(type)) continue;
    if (is_any_of(node, "CastLike")) likes.push_back(&node);
    if (input_of(graph, node, 0)->type == type) idle.push_back(&node);
  }
  if (idle.empty() && likes.empty()) return graph;
  for (Node* like : likes) turn_into_cast(*like, graph.values[like->outputs[0].value].type);
  CastDropper dropper(graph);
  for (const Node* cast : idle) dropper.drop(*cast);
  dropper.finish();
  return index(model);
}

}  // namespace mezzo::onnx
