#include "torch/routes/tied_gradients.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <vector>

namespace mezzo {
namespace {

using Place = std::pair<const void*, std::uint32_t>;

Place place_of(std::size_t input) {
  const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(input);
  return {edge.function.get(), edge.input_nr};
}

// Of the running backward pass. A node cannot be freed while another still has to reach it.
std::vector<Place>& places() {
  thread_local std::vector<Place> all;
  thread_local int pass = -1;
  const int running = torch::autograd::get_current_graph_task_id();
  if (std::exchange(pass, running) != running || running < 0) all.clear();
  return all;
}

}  // namespace

void note_dense_gradient(std::size_t input) {
  if (torch::autograd::get_current_node()) places().push_back(place_of(input));
}

bool has_dense_gradient(std::size_t input) {
  return !places().empty() && std::ranges::count(places(), place_of(input)) > 0;
}

}  // namespace mezzo
