#include "onnx/plan/min_cut.h"

#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/push_relabel_max_flow.hpp>

namespace mezzo::onnx {
namespace {

using Traits = boost::adjacency_list_traits<boost::vecS, boost::vecS, boost::directedS>;

struct Arc {
  std::int64_t capacity = 0;
  std::int64_t residual = 0;
  Traits::edge_descriptor reverse;
};

using Network =
    boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS, boost::no_property, Arc>;

void connect(Network& network, std::size_t from, std::size_t to, std::int64_t capacity) {
  const auto forth = add_edge(from, to, {.capacity = capacity}, network).first;
  const auto back = add_edge(to, from, {.reverse = forth}, network).first;
  network[forth].reverse = back;
}

// All the flow between the members of a larger net has to pass one arc of the net's cost.
void add_net(Network& network, const Net& net) {
  if (net.members.size() == 2) {
    connect(network, net.members[0], net.members[1], net.cost);
    connect(network, net.members[1], net.members[0], net.cost);
    return;
  }
  const std::size_t entry = add_vertex(network);
  const std::size_t exit = add_vertex(network);
  connect(network, entry, exit, net.cost);
  for (const std::int32_t member : net.members) {
    connect(network, member, entry, net.cost);
    connect(network, exit, member, net.cost);
  }
}

}  // namespace

std::vector<bool> min_cut(std::int32_t size, const std::vector<Net>& nets, std::int32_t source,
                          std::int32_t sink) {
  Network network(size);
  for (const Net& net : nets) add_net(network, net);
  boost::push_relabel_max_flow(network, source, sink, get(&Arc::capacity, network),
                               get(&Arc::residual, network), get(&Arc::reverse, network),
                               get(boost::vertex_index, network));
  std::vector<bool> reached(num_vertices(network));
  reached[source] = true;
  for (std::vector<std::size_t> pending = {static_cast<std::size_t>(source)}; !pending.empty();) {
    const std::size_t vertex = pending.back();
    pending.pop_back();
    for (const auto arc : boost::make_iterator_range(out_edges(vertex, network))) {
      const std::size_t next = target(arc, network);
      if (network[arc].residual == 0 || reached[next]) continue;
      reached[next] = true;
      pending.push_back(next);
    }
  }
  reached.resize(size);
  return reached;
}

}  // namespace mezzo::onnx
