// Autograd adds up the gradients of a tensor's uses in the tensor's own type. So a cell that runs
// for 1,000 steps would give its 16-bit weights a gradient that has stopped growing. After its
// first few uses, a tensor's gradients therefore go to a node that takes them in fp32.

#include <map>
#include <utility>

#include "torch/routes/functions.h"

namespace mezzo {
namespace {

using torch::autograd::Edge;
using torch::autograd::impl::gradient_edge;

// A weight with no more uses than these costs nothing, and at most twice as many stay in 16 bits.
constexpr int64_t kFewUses = 8;
// Each layer of a decoder reads the encoder's result twice, which is not worth a node.
constexpr int64_t kFewUsesOfActivation = 32;

// torch 2.11 holds its nodes in a shared_ptr, and later versions in an intrusive_ptr.
using NodePointer = decltype(Edge::function);
using WeakNode =
    std::conditional_t<std::is_same_v<NodePointer, std::shared_ptr<torch::autograd::Node>>,
                       std::weak_ptr<torch::autograd::Node>,
                       c10::weak_intrusive_ptr<torch::autograd::Node>>;

// A script that keeps its losses keeps their graphs, so only the uses of one version count.
struct Uses {
  WeakNode node;
  int64_t version = 0;
  int64_t count = 0;
  WeakNode gatherer = WeakNode(NodePointer());
};

Uses& uses_of(const Edge& edge, int64_t version) {
  thread_local std::map<std::pair<const void*, uint32_t>, Uses> all;
  thread_local size_t sweep_at = 0;
  if (all.size() > sweep_at) {
    std::erase_if(all, [](const auto& entry) { return entry.second.node.expired(); });
    sweep_at = (2 * all.size()) + 64;
  }
  const Uses none = {.node = WeakNode(edge.function), .version = version};
  Uses& uses = all.try_emplace({edge.function.get(), edge.input_nr}, none).first->second;
  if (uses.node.expired() || uses.version != version) uses = none;
  return uses;
}

int64_t few_uses_of(const at::TensorBase& tensor) {
  return tensor.is_leaf() ? kFewUses : kFewUsesOfActivation;
}

// A quick test. Each use holds the node that takes the tensor's gradients.
bool may_have_many_uses(const at::TensorBase& tensor) {
  const auto holders = tensor.is_leaf()
                           ? torch::autograd::impl::try_get_grad_accumulator(tensor).use_count()
                           : tensor.grad_fn().use_count();
  return std::cmp_greater(holders, few_uses_of(tensor));
}

// Counts a use of `tensor`. Null while it has had only few.
NodePointer gatherer_for(const at::Tensor& tensor) {
  if (!may_have_many_uses(tensor)) return {};
  const Edge edge = gradient_edge(tensor);
  if (edge.function->input_metadata(edge.input_nr).grad_dtype() == at::kFloat) return {};
  Uses& uses = uses_of(edge, tensor._version());
  if (++uses.count <= few_uses_of(tensor)) return {};
  if (NodePointer known = uses.gatherer.lock()) return known;
  const NoAutocast no_autocast;
  NodePointer gatherer = widen(tensor).grad_fn();
  // It runs last. Added after its large sum, the first uses' gradients would be rounded away.
  gatherer->set_sequence_nr(0);
  uses.gatherer = WeakNode(gatherer);
  return gatherer;
}

// A view such as `weight.T` may be made anew for each use. One of a part of an activation is most
// likely a step of a sequence, which shares no element with the other steps.
bool has_busy_base(const at::Tensor& tensor) {
  if (!tensor.is_view() || tensor.is_leaf()) return false;
  const at::TensorBase& base = tensor._base();
  return base.requires_grad() && may_have_many_uses(base) && allows_functions(tensor) &&
         (base.is_leaf() || tensor.numel() >= base.numel());
}

void gather_under_view(const at::Tensor& view) {
  const at::Tensor base(view._base());
  torch::autograd::edge_list& edges = view.grad_fn()->next_edges();
  if (edges.size() != 1 || edges[0] != gradient_edge(base)) return;
  if (NodePointer gatherer = gatherer_for(base)) edges[0] = Edge(std::move(gatherer), 0);
}

bool is_busy(const at::Tensor& tensor) {
  return tensor.defined() && is_16_bit(tensor.scalar_type()) && tensor.requires_grad() &&
         (may_have_many_uses(tensor) || has_busy_base(tensor));
}

// `tensor` itself, or the same memory with its gradient led to the gatherer.
at::Tensor counted(const at::Tensor& tensor) {
  if (!is_busy(tensor) || !allows_functions(tensor)) return tensor;
  if (has_busy_base(tensor)) gather_under_view(tensor);
  NodePointer gatherer = gatherer_for(tensor);
  if (!gatherer) return tensor;
  at::Tensor stand_in = tensor.detach();
  torch::autograd::impl::set_gradient_edge(stand_in, Edge(std::move(gatherer), 0));
  return stand_in;
}

}  // namespace

at::Tensor count_use(const at::Tensor& tensor) {
  return autograd_records() ? counted(tensor) : tensor;
}

void gather_repeated_uses(Call& call) {
  // Someone else's op may look for the very tensor that it was given.
  if (!autograd_records() || call.facts().custom) return;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    if (call.facts().roles[i] != Role::input) continue;
    bool has_busy = false;
    for_each_tensor(call.arguments()[i],
                    [&](const at::Tensor& each) { has_busy |= is_busy(each); });
    if (has_busy) map_tensors(call.arguments()[i], counted);
  }
}

}  // namespace mezzo
