// The hooks by which a weight's gradients reach its `Parameter`.

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <mutex>

#include "torch/cast/memory_notes.h"
#include "torch/step/parameter.h"
#include "torch/step/scaled_gradients.h"

namespace mezzo {

namespace autograd = torch::autograd;

namespace {

// The lock under which an accumulator adds to `.grad`, when several threads run backward passes.
struct NodeMutex : autograd::Node {
  static std::mutex& of(autograd::Node& node) { return node.*(&NodeMutex::mutex_); }
};

template <class Hook>
bool has_hook(const std::vector<std::unique_ptr<autograd::FunctionPreHook>>& hooks,
              const Parameter& owner) {
  return std::ranges::any_of(hooks, [&](const auto& hook) {
    const auto* ours = dynamic_cast<const Hook*>(hook.get());
    return ours != nullptr && ours->owner.lock().get() == &owner;
  });
}

// A hook after the accumulation reads `.grad` before the pass has ended, so its memory must be
// `is_watched` by then. The accumulator keeps a fresh tensor as it is. See Note [Clipping by hand].
at::Tensor watched_early(const at::Tensor& weight, at::Tensor arriving) {
  struct Watch {};
  if (!weight.grad().defined() && arriving.defined() && is_plain(arriving)) {
    arriving = at::empty_like(weight, arriving.options()).copy_(arriving);
  }
  const at::Tensor& kept = weight.grad().defined() ? weight.grad() : arriving;
  if (kept.has_storage()) MemoryNotes<Watch>::instance().set(kept.storage(), {});
  return arriving;
}

// On the accumulating node and not on the tensor, so that `autograd.grad` does not reach it.
struct Hook final : autograd::FunctionPreHook {
  Hook(std::weak_ptr<Parameter> owner, autograd::Node& accumulator)
      : owner(std::move(owner)), accumulator(&accumulator) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    const std::shared_ptr<Parameter> parameter = owner.lock();
    if (!parameter || !parameter->watched() || !gradients[0].defined()) return gradients;
    const std::scoped_lock lock(NodeMutex::of(*accumulator));
    at::Tensor arriving = parameter->receive(gradients[0]);
    if (accumulator->tensor_post_acc_grad_hooks() && scale_of_running_pass().scale != 1) {
      arriving = watched_early(parameter->weight(), std::move(arriving));
    }
    return {std::move(arriving)};
  }

  std::weak_ptr<Parameter> owner;
  autograd::Node* accumulator;
};

// On the tensor. It puts a `Hook` on the accumulating node just before that node's hooks run.
//
// Keeping one node alive with its hook would be simpler, but a node belongs for good to the stream
// on which it was made. Side streams and CUDA graphs need a new node for each pass.
struct HookInstaller final : autograd::FunctionPreHook {
  explicit HookInstaller(std::weak_ptr<Parameter> owner) : owner(std::move(owner)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    const std::shared_ptr<Parameter> parameter = owner.lock();
    if (!parameter) return gradients;
    if (const auto node = autograd::get_current_node()) {
      const std::scoped_lock lock(NodeMutex::of(*node));
      if (!has_hook<Hook>(node->pre_hooks(), *parameter)) {
        node->add_pre_hook(std::make_unique<Hook>(parameter, *node));
      }
    }
    return gradients;
  }

  std::weak_ptr<Parameter> owner;
};

}  // namespace

void Parameter::watch() {
  master_.follow_weight();
  if (!weight().requires_grad() || !weight().is_leaf()) return;
  watched_ = true;
  // The first `register_hook` on a tensor drops all its other hooks.
  auto& hooks = autograd::impl::hooks(weight());
  if (has_hook<HookInstaller>(hooks, *this)) return;
  hooks.push_back(std::make_unique<HookInstaller>(weak_from_this()));
}

void Parameter::unwatch() {
  scale_ = 1;
  settle();
  if (!std::exchange(watched_, false)) return;
  std::erase_if(autograd::impl::hooks(weight()), [](const auto& hook) {
    return dynamic_cast<const HookInstaller*>(hook.get()) != nullptr;
  });
}

void Parameter::expect_scale(double scale) {
  const bool ends_pass = expected_scale_.exchange(scale) != 0 && scale == 0;
  if (ends_pass && weight().grad().has_storage()) {
    scaled_memory_ = weight().grad().storage().getWeakStorageImpl();
  }
}

bool Parameter::has_other_hooks() const {
  return watched_ && weight().requires_grad() && autograd::impl::hooks(weight()).size() > 1;
}

}  // namespace mezzo
