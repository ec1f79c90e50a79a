#include "provider/partition.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include "provider/contract.h"
#include "provider/idioms.h"
#include "provider/program/translate.h"

namespace mezzo::provider {
namespace {

bool computes(const Graph& graph, const Node& node) {
  if (node.handles.size() > 1) return true;
  std::vector<std::int32_t> types;
  for (const Operand& input : node.inputs) {
    if (input) types.push_back(static_cast<std::int32_t>(graph.type_of(input)));
  }
  const auto outputs = std::ranges::count_if(node.outputs, &Operand::has_value);
  return provider_computes(node.op, types, outputs) && node.outputs[0];
}

bool is_cast(const Graph& graph, const Node& node) {
  return node.op == "Cast" && graph.is_floating(node.inputs[0]) &&
         graph.is_floating(node.outputs[0]);
}

bool is_widened(const Graph& graph, Operand value) {
  const Node* cast = graph.producer(value);
  return cast != nullptr && cast->op == "Cast" && graph.type_of(cast->inputs[0]) == Element::bf16;
}

bool is_exact_constant(const Graph& graph, Operand value) {
  const auto tensor = graph.constant(value);
  if (!tensor) return false;
  const std::span numbers(static_cast<const float*>(tensor->data), count_of(tensor->shape));
  return std::ranges::all_of(
      numbers, [](float number) { return (std::bit_cast<std::uint32_t>(number) & 0xFFFF) == 0; });
}

bool is_product(const Node& node) {
  return node.op == "MatMul" || node.op == "Gemm" || node.op == "Conv";
}

bool is_exact_product(const Graph& graph, const Node& node) {
  return is_product(node) && computes(graph, node) && is_widened(graph, node.inputs[0]) &&
         (is_widened(graph, node.inputs[1]) || is_exact_constant(graph, node.inputs[1]));
}

bool may_take(const Graph& graph, const Node& node) {
  if (node.op.empty() || is_product(node)) return false;
  if (computes(graph, node) || is_cast(graph, node)) return true;
  return graph.is_floating(node.input(0)) &&
         std::ranges::all_of(node.outputs, &Operand::has_value) &&
         (kind_of(node) == Kind::view || is_mean_of_last_axis(graph, node));
}

void for_each_producer(const Graph& graph, const Node& node, const auto& visit) {
  for (const Operand& input : node.inputs) {
    if (const auto producer = input ? graph.values[*input].producer : std::nullopt)
      visit(*producer);
  }
}

std::vector<bool> choose(const Graph& graph) {
  std::vector<bool> taken(graph.nodes.size());
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    taken[id] = must_take(graph, node) || is_exact_product(graph, node) ||
                (taken[id] && may_take(graph, node));
    if (taken[id]) for_each_producer(graph, node, [&](std::size_t other) { taken[other] = true; });
  }
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    if (!is_cast(graph, graph.nodes[id])) continue;
    for_each_producer(graph, graph.nodes[id],
                      [&](std::size_t other) { taken[id] = taken[id] || taken[other]; });
  }
  return taken;
}

// A taken node lies in the region of its phase, from 1 on. Any other runs after that region.
std::vector<std::size_t> phases_of(const Graph& graph, const std::vector<bool>& taken) {
  std::vector<std::size_t> phases(graph.nodes.size());
  std::vector<bool> fused(graph.nodes.size());
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    const Kind kind = taken[id] ? kind_of(graph.nodes[id]) : Kind::unknown;
    phases[id] = taken[id] ? 1 : 0;
    fused[id] = kind == Kind::source;
    for_each_producer(graph, graph.nodes[id], [&](std::size_t other) {
      phases[id] = std::max(phases[id], phases[other] + (taken[id] && !taken[other] ? 1 : 0));
      fused[id] = fused[id] || (kind == Kind::elementwise && fused[other]);
    });
  }
  constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  std::vector<std::size_t> latest(graph.nodes.size(), kNever);
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (taken[id] && !fused[id] && latest[id] != kNever) phases[id] = latest[id];
    for_each_producer(graph, graph.nodes[id], [&](std::size_t other) {
      latest[other] = std::min(latest[other], phases[id]);
    });
  }
  return phases;
}

}  // namespace

bool must_take(const Graph& graph, const Node& node) {
  const auto is_bf16 = [&](Operand value) { return graph.type_of(value) == Element::bf16; };
  return std::ranges::any_of(node.inputs, is_bf16) && computes(graph, node);
}

std::vector<std::vector<std::size_t>> find_regions(const Graph& graph) {
  const std::vector<bool> taken = choose(graph);
  const std::vector<std::size_t> phases = phases_of(graph, taken);
  std::vector<std::vector<std::size_t>> regions(graph.nodes.size() + 1);
  for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
    if (taken[id]) regions[phases[id]].push_back(id);
  }
  std::erase_if(regions, [](const auto& region) { return region.empty(); });
  return regions;
}

}  // namespace mezzo::provider
