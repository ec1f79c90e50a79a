#include "torch/cast/region.h"

#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <utility>

#include "core/decision.h"
#include "core/formats.h"
#include "torch/allocator.h"
#include "torch/cast/interception.h"
#include "torch/cast/observer.h"
#include "torch/cast/operand_casts.h"
#include "torch/cast/softmax.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// The last one's flag is that of `kRegionKey`.
constexpr std::array kDevices = {at::kCPU, at::kCUDA, at::kIPU};

struct Current {
  std::shared_ptr<const Region> region;
  // The autograd node that was running when the region was entered, as in a recomputation.
  const void* backward_node = nullptr;
  bool inside_op = false;
};

Current& current() {
  thread_local Current state;
  return state;
}

const void* running_node() { return torch::autograd::get_current_node().get(); }

// Inside an autograd function both kinds of AD are off.
bool is_in_function() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
         !c10::InferenceMode::is_enabled();
}

void change_region(const auto& change) {
  if (!current().region) return;
  Region region = *current().region;
  change(region);
  region.called_by_function = is_in_function();
  current().region = std::make_shared<const Region>(std::move(region));
}

// Autograd hands its threads torch's own thread-local state, and so autocast's flags without the
// region that has set them. That state has an autocast type for every kind of device, and a region
// leaves its mark in the one for a kind that no longer exists.
constexpr at::DeviceType kMarkedDevice = at::DeviceType::OPENGL;

bool is_marked() { return at::autocast::get_autocast_dtype(kMarkedDevice) == at::kBool; }

void set_mark(bool marked) {
  at::autocast::set_autocast_dtype(kMarkedDevice, marked ? at::kBool : at::ScalarType::Undefined);
}

ThreadState enter(Region region) {
  allocator::install();
  intercept_ops();
  ThreadState outer = ThreadState::capture();
  // Level O0 is plain PyTorch, while an fp32 region has to widen what it is given.
  const bool casts = region.dtype != Dtype::fp32 || region.binds_models;
  for (const at::DeviceType device : kDevices) {
    at::autocast::set_autocast_enabled(device, casts);
    if (casts) at::autocast::set_autocast_dtype(device, scalar_type(region.dtype));
  }
  c10::impl::tls_set_dispatch_key_included(kRegionKey, casts);
  // Custom ops may have autocast kernels of their own, whose cache would serve stale weights.
  at::autocast::set_autocast_cache_enabled(false);
  set_mark(true);
  region.called_by_function = is_in_function();
  current() = {.region = std::make_shared<const Region>(std::move(region)),
               .backward_node = running_node()};
  return outer;
}

Region inherited() { return current().region ? *current().region : Region{}; }

}  // namespace

ThreadState ThreadState::capture() {
  ThreadState state;
  state.region_ = current().region;
  state.backward_node_ = current().backward_node;
  state.inside_op_ = current().inside_op;
  state.marked_ = is_marked();
  state.has_region_key_ = c10::impl::tls_is_dispatch_key_included(kRegionKey);
  for (size_t i = 0; i < kDevices.size(); ++i) {
    state.autocast_[i] = {.enabled = at::autocast::is_autocast_enabled(kDevices[i]),
                          .dtype = at::autocast::get_autocast_dtype(kDevices[i])};
  }
  state.autocast_cache_ = at::autocast::is_autocast_cache_enabled();
  return state;
}

void ThreadState::restore() const {
  current() = {.region = region_, .backward_node = backward_node_, .inside_op = inside_op_};
  for (size_t i = 0; i < kDevices.size(); ++i) {
    at::autocast::set_autocast_enabled(kDevices[i], autocast_[i].enabled);
    at::autocast::set_autocast_dtype(kDevices[i], autocast_[i].dtype);
  }
  at::autocast::set_autocast_cache_enabled(autocast_cache_);
  set_mark(marked_);
  c10::impl::tls_set_dispatch_key_included(kRegionKey, has_region_key_);
  if (region_) return;
  forget_captured_casts();
  note_escaped_softmaxes();
}

ThreadState ThreadState::resume() const {
  ThreadState outer = capture();
  restore();
  current().backward_node = running_node();
  change_region([](const Region&) {});
  return outer;
}

ThreadState enter_region(Dtype dtype, const Policy& policy, const std::string& scope) {
  require_16_bits(dtype);
  Region region = inherited();
  region.dtype = dtype;
  region.policy = policy;
  region.binds_models = false;
  if (!scope.empty()) region.scope = scope;
  return enter(std::move(region));
}

ThreadState enter_fp32() {
  Region region = inherited();
  region.dtype = Dtype::fp32;
  region.binds_models = true;
  return enter(std::move(region));
}

ThreadState enter_following() {
  static const Policy policy = Policy::parse("[[rule]]\nclass = 'follow'");
  Region region = inherited();
  region.policy = policy;
  return enter(std::move(region));
}

ThreadState enter_model(Region region) {
  region.in_model = true;
  if (current().region && current().region->binds_models) {
    region.dtype = Dtype::fp32;
    region.binds_models = true;
  }
  return enter(std::move(region));
}

ThreadState enter_scope(std::string scope) {
  ThreadState outer = ThreadState::capture();
  change_region([&](Region& region) { region.scope = std::move(scope); });
  return outer;
}

ThreadState leave_regions() {
  ThreadState outer = ThreadState::capture();
  current() = {};
  set_mark(false);
  c10::impl::tls_set_dispatch_key_included(kRegionKey, false);
  for (const at::DeviceType device : kDevices) at::autocast::set_autocast_enabled(device, false);
  return outer;
}

const Region* current_region() { return current().region.get(); }

const Region* region_for_op() {
  if (const Region* own = current_region()) return own;
  static const Region inherited;
  return is_marked() && running_node() != nullptr ? &inherited : nullptr;
}

bool follows_scopes() {
  const Region* region = current_region();
  return region != nullptr && (observer() || has_scopes(region->policy) || in_users_function());
}

bool is_plainly_inside(std::uint64_t model) {
  const Region* region = current_region();
  return region != nullptr && region->model == model && !follows_scopes() &&
         std::ranges::all_of(kDevices,
                             [](auto d) { return at::autocast::is_autocast_enabled(d); }) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

bool in_users_function() {
  const Region* region = current_region();
  return is_in_function() && (region == nullptr || !region->called_by_function) &&
         !c10::impl::dispatch_mode_enabled();
}

bool in_backward() { return running_node() != current().backward_node; }

InsideOp::InsideOp() : outer_(std::exchange(current().inside_op, true)) {}

InsideOp::~InsideOp() { current().inside_op = outer_; }

bool InsideOp::active() { return current().inside_op; }

}  // namespace mezzo
