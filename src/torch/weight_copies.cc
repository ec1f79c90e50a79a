#include "torch/weight_copies.h"

#include <ATen/ops/empty.h>

#include <unordered_map>

#include "kernels/convert.h"
#include "torch/functions.h"

namespace mezzo {
namespace {

using Copies = std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

Copies& copies() {
  thread_local Copies by_weight;
  return by_weight;
}

at::Tensor earlier_copy(const at::Tensor& weight, at::ScalarType type) {
  const auto found = copies().find(weight.unsafeGetTensorImpl());
  if (found == copies().end()) return {};
  c10::Storage storage(found->second.lock());
  if (!storage || storage.nbytes() != weight.numel() * c10::elementSize(type)) return {};
  const at::Tensor copy = at::empty({0}, weight.options().dtype(type))
                              .set_(std::move(storage), 0, weight.sizes(), weight.strides());
  return kernels::converts_to(const_span(weight), const_span(copy), torch_threads()) ? copy
                                                                                     : at::Tensor();
}

struct SharedCast : Function<SharedCast> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& weight,
                            at::ScalarType type) {
    at::Tensor copy = earlier_copy(weight, type);
    if (copy.defined()) return copy;
    copy = weight.to(type);
    copies().insert_or_assign(weight.unsafeGetTensorImpl(), copy.storage().getWeakStorageImpl());
    return copy;
  }

  static variable_list backward(AutogradContext* /*context*/, variable_list gradients) {
    return {gradients[0].to(at::kFloat), {}};
  }
};

}  // namespace

at::Tensor cast_weight(const at::Tensor& tensor, at::ScalarType type) {
  const bool is_weight = tensor.scalar_type() == at::kFloat && tensor.is_leaf() &&
                         records_gradient(tensor) && fits_span(tensor) && allows_functions(tensor);
  return is_weight ? SharedCast::apply(tensor, type) : tensor.to(type);
}

void forget_weight_copies() { copies().clear(); }

}  // namespace mezzo
