// These views may show one element many times, and their backward kernels add up its gradients in
// the type that they are given.

#include <ATen/ops/as_strided_copy_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/unfold_copy_ops.h>
#include <ATen/ops/unfold_ops.h>
#include <torch/library.h>

#include "torch/cast/interception.h"
#include "torch/cast/region.h"
#include "torch/routes/functions.h"

namespace mezzo {
namespace {

// Not boxed, because most other views call `as_strided`.
template <class Op, c10::DispatchKey key, class Schema = Op::schema>
struct Kernel;

template <class Op, c10::DispatchKey key, class... Arguments>
struct Kernel<Op, key, at::Tensor(Arguments...)> {
  static at::Tensor run(c10::DispatchKeySet keys, Arguments... arguments) {
    at::Tensor view = Op::redispatch(keys_after(keys, key), std::move(arguments)...);
    if (records_gradient(view) && is_16_bit(view.scalar_type()) && current_region() != nullptr &&
        view.grad_fn()) {
      widen_gradient_of(view);
    }
    return view;
  }
};

template <c10::DispatchKey key, class... Ops>
void watch(torch::Library& library) {
  (library.impl(Ops::name, torch::dispatch(key, &Kernel<Ops, key>::run)), ...);
}

template <class... Ops>
torch::Library* watch_on_both_devices() {
  auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  watch<c10::DispatchKey::AutocastCPU, Ops...>(*library);
  watch<c10::DispatchKey::AutocastCUDA, Ops...>(*library);
  return library;
}

}  // namespace

void watch_overlapping_views() {
  // Never destroyed: at exit the dispatcher may be gone already.
  [[maybe_unused]] static const torch::Library* const library =
      watch_on_both_devices<at::_ops::unfold, at::_ops::unfold_copy, at::_ops::as_strided,
                            at::_ops::as_strided_copy>();
}

}  // namespace mezzo
