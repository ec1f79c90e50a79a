#include "torch/cast/call.h"

#include "torch/cast/interception.h"
#include "torch/cast/region.h"
#include "torch/tensors.h"

namespace mezzo {

c10::DispatchKeySet Call::keys_after_autocast() const {
  return keys_after(keys_, key_) - c10::autocast_dispatch_keyset;
}

const c10::IValue& Call::argument(std::string_view name) const {
  static const c10::IValue none;
  const std::optional<int> index = op_.schema().argumentIndexWithName(name);
  return index ? arguments()[*index] : none;
}

void Call::run() {
  // Each level of a `torch.func` transform hands the op to the next with autocast on again.
  std::optional<InsideOp> decided;
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    decided.emplace();
  }
  const NoAutocast no_autocast;
  op_.redispatchBoxed(keys_after_autocast(), stack_);
}

void Call::run_in_parts() {
  const InsideOp inside;
  op_.redispatchBoxed(keys_after_autocast(), stack_);
}

void Call::finish(c10::ArrayRef<at::Tensor> results) {
  stack_->resize(stack_->size() - facts_->roles.size());
  stack_->insert(stack_->end(), results.begin(), results.end());
}

}  // namespace mezzo
