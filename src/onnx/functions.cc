#include "onnx/functions.h"

#include <onnx/inliner/inliner.h>

#include <format>
#include <map>
#include <tuple>

#include "mezzo/error.h"
#include "onnx/proto.h"
#include "onnx/wire.h"

namespace mezzo::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<proto::NodeProto>;

constexpr double kMostNodes = 5e6;

// ONNX's inliner would drop an attribute that the call leaves to its default.
void pass_defaults(const proto::FunctionProto& function, proto::NodeProto& call) {
  for (const proto::AttributeProto& fallback : function.attribute_proto()) {
    if (find_attribute(call, fallback.name()) == nullptr) *call.add_attribute() = fallback;
  }
}

// Readies each call, and measures what inlining would make before it takes the memory or the stack.
class Expansion {
 public:
  struct Size {
    double nodes = 0;
    int depth = 0;
  };

  explicit Expansion(Model& model) : model_(model) {
    for (proto::FunctionProto& function : *model.proto().mutable_functions()) {
      functions_[{function.domain(), function.name(), function.overload()}].proto = &function;
    }
  }

  Size measure(Nodes& nodes, int depth) {
    Size size;
    const auto include = [&](const Size& inner) {
      size = {.nodes = size.nodes + inner.nodes, .depth = std::max(size.depth, inner.depth + 1)};
    };
    require_depth(depth);
    for (proto::NodeProto& node : nodes) {
      ++size.nodes;
      for_each_subgraph(node, [&](proto::GraphProto& graph, auto&) {
        include(measure(*graph.mutable_node(), depth + 1));
      });
      const auto called = functions_.find({node.domain(), node.op_type(), node.overload()});
      if (called == functions_.end()) continue;
      auto& [function, known] = called->second;
      pass_defaults(*function, node);
      if (!known) known = measure(*function->mutable_node(), depth + 1);
      include(*known);
    }
    require_depth(depth + size.depth);
    return size;
  }

 private:
  struct Function {
    proto::FunctionProto* proto = nullptr;
    std::optional<Size> size;
  };

  void require_depth(int depth) const {
    if (depth <= kDeepestNesting) return;
    throw InputError(
        std::format("{} has a function that calls itself, or nests calls more than {} deep, which "
                    "is mezzo's limit",
                    model_.name, kDeepestNesting));
  }

  const Model& model_;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, Function> functions_;
};

}  // namespace

void inline_functions(Model& model) {
  if (model.proto().functions().empty()) return;
  if (Expansion(model).measure(*model.proto().mutable_graph()->mutable_node(), 0).nodes >
      kMostNodes) {
    throw InputError(
        std::format("the functions of {} expand to more than {:.0f} nodes, which is mezzo's limit",
                    model.name, kMostNodes));
  }
  try {
    proto::inliner::InlineLocalFunctions(model.proto(), true);
  } catch (const std::runtime_error& error) {
    throw InputError(
        std::format("the functions of {} cannot be inlined: {}", model.name, error.what()));
  }
  if (!model.proto().functions().empty()) {
    throw InputError(
        std::format(R"({}: the function "{}" needs other opsets than the model; export it again)",
                    model.name, model.proto().functions(0).name()));
  }
}

}  // namespace mezzo::onnx
