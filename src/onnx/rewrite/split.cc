#include "onnx/rewrite/split.h"

#include <deque>
#include <format>
#include <map>

#include "onnx/io/proto.h"
#include "onnx/plan/sums.h"

namespace mezzo::onnx {
namespace {

// Slices that start at a multiple of this keep their kernels' vector loads.
constexpr std::int64_t kAlignment = 32;

class Splitter {
 public:
  Splitter(proto::GraphProto& graph, const proto::NodeProto& node, Names& names)
      : graph_(graph), names_(names), name_(name_of(node)) {}

  // Gives the node a new name and a new output.
  std::string label(proto::NodeProto& node, std::string_view what) {
    node.set_name(names_.fresh(std::format("{}_{}", name_, what)));
    node.clear_output();
    node.add_output(names_.fresh(node.name() + "_output"));
    return node.output(0);
  }

  std::string slice(const std::string& factor, std::int64_t axis, std::int64_t begin,
                    std::int64_t end) {
    return add("Slice", {factor, integer(begin), integer(end), integer(axis)}).output(0);
  }

  // Returns the last Add.
  proto::NodeProto& add_in_pairs(std::deque<std::string> terms) {
    while (true) {
      proto::NodeProto& sum = add("Add", {terms[0], terms[1]});
      terms.erase(terms.begin(), terms.begin() + 2);
      if (terms.empty()) return sum;
      terms.push_back(sum.output(0));
    }
  }

 private:
  proto::NodeProto& add(const char* op, std::initializer_list<std::string> inputs) {
    proto::NodeProto& node = *graph_.add_node();
    node.set_op_type(op);
    for (const std::string& input : inputs) node.add_input(input);
    label(node, op);
    return node;
  }

  std::string integer(std::int64_t value) {
    std::string& name = integers_[value];
    if (!name.empty()) return name;
    name = names_.fresh(std::format("{}_{}", name_, value));
    proto::TensorProto& tensor = *graph_.add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(proto::TensorProto::INT64);
    tensor.add_dims(1);
    tensor.add_int64_data(value);
    return name;
  }

  proto::GraphProto& graph_;
  Names& names_;
  std::string name_;
  std::map<std::int64_t, std::string> integers_;
};

std::int64_t start_of_part(std::int64_t size, int part, int parts) {
  if (part == parts) return size;
  const std::int64_t unit = size >= kAlignment * parts ? kAlignment : 1;
  return size / unit * part / parts * unit;
}

}  // namespace

void split_sum(const Graph& graph, const Node& node, int parts, Names& names) {
  proto::GraphProto& owner = *graph.graphs[node.graph].proto;
  const proto::NodeProto whole = *node.proto;
  const SumAxes axes = axes_of_sum(graph, node).value_or(SumAxes());
  Splitter splitter(owner, whole, names);
  std::deque<std::string> terms;
  for (int i = 0; i < parts; ++i) {
    const std::int64_t begin = start_of_part(axes.size, i, parts);
    const std::int64_t end = start_of_part(axes.size, i + 1, parts);
    proto::NodeProto& part = i == 0 ? *node.proto : (*owner.add_node() = whole);
    if (i > 0 && part.input_size() > 2) part.mutable_input()->RemoveLast();  // The bias.
    part.set_input(0, splitter.slice(whole.input(0), axes.left, begin, end));
    part.set_input(1, splitter.slice(whole.input(1), axes.right, begin, end));
    terms.push_back(splitter.label(part, std::format("part{}", i + 1)));
  }
  if (!whole.name().empty()) node.proto->set_name(whole.name());
  splitter.add_in_pairs(std::move(terms)).set_output(0, whole.output(0));
}

}  // namespace mezzo::onnx
