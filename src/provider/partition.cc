#include "provider/partition.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

bool is_widened(const Graph& graph, Operand value) {
  const Node* cast = graph.producer(value);
  return cast != nullptr && cast->op == "Cast" && graph.type_of(cast->inputs[0]) == Element::bf16;
}

bool is_exact_constant(const Graph& graph, Operand value) {
  const auto tensor = graph.constant(value);
  if (!tensor) return false;
  const std::span numbers(reinterpret_cast<const float*>(tensor->buffer->data),
                          count_of(tensor->shape));
  return std::ranges::all_of(
      numbers, [](float number) { return (std::bit_cast<std::uint32_t>(number) & 0xFFFF) == 0; });
}

bool is_exact_product(const Graph& graph, const Node& node) {
  return (node.op == "MatMul" || node.op == "Gemm" || node.op == "Conv" ||
          node.op == "ConvTranspose") &&
         is_widened(graph, node.input(0)) &&
         (is_widened(graph, node.input(1)) || is_exact_constant(graph, node.input(1)));
}

// The runtime maps a table of embeddings from its file, and so holds only the rows that are read.
bool looks_up_table(const Graph& graph, const Node& node) {
  const auto table = node.op == "Gather" ? graph.constant(node.input(0)) : std::nullopt;
  return table && count_of(table->shape) > (1 << 16);
}

// Whether its results follow from shapes and constants, and are about as small as shapes.
bool is_static(const Graph& graph, const Node& node, const std::vector<bool>& statics) {
  const auto follows = [&](Operand value) {
    const auto producer = value ? graph.values[*value].producer : std::nullopt;
    return producer ? statics[*producer] : !value || graph.constant(value);
  };
  if (node.op == "Shape" || node.op == "Size") return true;
  if (node.op == "Expand" || node.op == "ConstantOfShape") {
    const Node* shape = graph.producer(node.inputs.back());
    if (shape == nullptr || shape->op != "Shape" || !follows(shape->input(0))) return false;
  }
  return std::ranges::all_of(node.inputs, follows);
}

// The runtime's MatmulTransposeFusion crashes on a Transpose in bf16 that is widened for a MatMul.
bool would_crash_a_fusion(const Graph& graph, const Node& node) {
  const auto is_read_by = [&](const Node& writer, const auto& test) {
    const Operand output = writer.outputs.front();
    return output && std::ranges::any_of(graph.values[*output].consumers,
                                         [&](std::size_t id) { return test(graph.nodes[id]); });
  };
  const auto multiplies = [](const Node& reader) { return reader.op.ends_with("MatMul"); };
  return node.op == "Transpose" && graph.type_of(node.input(0)) == Element::bf16 &&
         is_read_by(node, [&](const Node& reader) {
           return reader.op == "Cast" && is_read_by(reader, multiplies);
         });
}

enum class Wish : std::uint8_t { cannot, may, must };

std::vector<Wish> wishes_of(const Graph& graph) {
  std::vector<Wish> wishes(graph.nodes.size());
  std::vector<bool> statics(graph.nodes.size());
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    const Signature signature = graph.signature_of(node);
    const Op* op = find_op(signature);
    if (op == nullptr) continue;
    statics[id] = op->role != Role::multiplies && is_static(graph, node, statics);
    if (must_take(graph, node) || is_exact_product(graph, node) ||
        would_crash_a_fusion(graph, node)) {
      wishes[id] = Wish::must;
    } else if (is_of_integers(*op, signature)
                   ? statics[id]
                   : op->role != Role::multiplies && !looks_up_table(graph, node)) {
      wishes[id] = Wish::may;
    }
  }
  return wishes;
}

void for_each_producer(const Graph& graph, const Node& node, const auto& visit) {
  for (const Operand& input : node.inputs) {
    if (const auto producer = input ? graph.values[*input].producer : std::nullopt)
      visit(*producer);
  }
}

std::vector<bool> choose(const Graph& graph, const std::vector<Wish>& wishes) {
  std::vector<bool> taken(graph.nodes.size());
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    taken[id] = wishes[id] == Wish::must;
    for_each_producer(graph, graph.nodes[id], [&](std::size_t other) {
      taken[id] = taken[id] || (taken[other] && wishes[id] == Wish::may);
    });
  }
  const auto has_only_taken_readers = [&](Operand value) {
    return !value || std::ranges::all_of(graph.values[*value].consumers,
                                         [&](std::size_t reader) { return taken[reader]; });
  };
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (wishes[id] == Wish::may &&
        std::ranges::all_of(graph.nodes[id].outputs, has_only_taken_readers))
      taken[id] = true;
  }
  return taken;
}

// A taken node lies in the region of its phase, from 1 on. Any other runs after that region.
std::vector<std::size_t> phases_of(const Graph& graph, const std::vector<bool>& taken) {
  std::vector<std::size_t> phases(graph.nodes.size());
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    phases[id] = taken[id] ? 1 : 0;
    for_each_producer(graph, graph.nodes[id], [&](std::size_t other) {
      phases[id] = std::max(phases[id], phases[other] + (taken[id] && !taken[other] ? 1 : 0));
    });
  }
  constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  std::vector<std::size_t> latest(graph.nodes.size(), kNever);
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (taken[id] && latest[id] != kNever) phases[id] = latest[id];
    for_each_producer(graph, graph.nodes[id], [&](std::size_t other) {
      latest[other] = std::min(latest[other], phases[id]);
    });
  }
  return phases;
}

}  // namespace

bool must_take(const Graph& graph, const Node& node) {
  const auto is_bf16 = [&](Operand value) { return graph.type_of(value) == Element::bf16; };
  if (std::ranges::none_of(node.inputs, is_bf16) && std::ranges::none_of(node.outputs, is_bf16))
    return false;
  const Op* op = find_op(graph.signature_of(node));
  return op != nullptr && op->role != Role::moves;
}

std::vector<std::vector<std::size_t>> find_regions(const Graph& graph) {
  const std::vector<Wish> wishes = wishes_of(graph);
  const std::vector<bool> taken = choose(graph, wishes);
  const std::vector<std::size_t> phases = phases_of(graph, taken);
  std::vector<std::vector<std::size_t>> regions(graph.nodes.size() + 1);
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    if (taken[id]) regions[phases[id]].push_back(id);
  }
  std::erase_if(regions, [&](const auto& region) {
    return std::ranges::none_of(region, [&](std::size_t id) { return wishes[id] == Wish::must; });
  });
  return regions;
}

}  // namespace mezzo::provider
