#include "torch/shared_casts.h"

#include <ATen/ops/empty.h>

#include <unordered_map>

#include "kernels/convert.h"
#include "torch/functions.h"

namespace mezzo {
namespace {

class Copies {
 public:
  static Copies& of_this_thread() {
    thread_local Copies copies;
    return copies;
  }

  [[nodiscard]] at::Tensor find(const at::Tensor& tensor, at::ScalarType type) const {
    const auto found = by_source_.find(tensor.unsafeGetTensorImpl());
    if (found == by_source_.end()) return {};
    c10::Storage storage(found->second.lock());
    if (!storage || storage.nbytes() != tensor.numel() * c10::elementSize(type)) return {};
    const at::Tensor copy = at::empty({0}, tensor.options().dtype(type))
                                .set_(std::move(storage), 0, tensor.sizes(), tensor.strides());
    const bool same = kernels::converts_to(const_span(tensor), const_span(copy), torch_threads());
    return same ? copy : at::Tensor();
  }

  void add(const at::Tensor& tensor, const at::Tensor& copy) {
    // A whole training loop may run in one region.
    if (by_source_.size() > sweep_at_) {
      std::erase_if(by_source_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = (2 * by_source_.size()) + 64;
    }
    by_source_.insert_or_assign(tensor.unsafeGetTensorImpl(), copy.storage().getWeakStorageImpl());
  }

  void clear() { by_source_.clear(); }

 private:
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> by_source_;
  size_t sweep_at_ = 0;
};

struct SharedCast : Function<SharedCast> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& tensor,
                            at::ScalarType type) {
    at::Tensor copy = Copies::of_this_thread().find(tensor, type);
    if (copy.defined()) return copy;
    copy = tensor.to(type);
    Copies::of_this_thread().add(tensor, copy);
    return copy;
  }

  static variable_list backward(AutogradContext* /*context*/, variable_list gradients) {
    return {gradients[0].to(at::kFloat), {}};
  }
};

}  // namespace

at::Tensor shared_cast(const at::Tensor& tensor, at::ScalarType type) {
  const bool shares = tensor.scalar_type() == at::kFloat && autograd_records() &&
                      fits_span(tensor) && allows_functions(tensor);
  return shares ? SharedCast::apply(tensor, type) : tensor.to(type);
}

void forget_shared_casts() { Copies::of_this_thread().clear(); }

}  // namespace mezzo
