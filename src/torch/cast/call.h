#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string_view>

#include "torch/cast/op_facts.h"

namespace mezzo {

// One call of an op, caught on an autocast key. Its arguments lie on top of the dispatcher's
// stack until it has run, and its results after that.
class Call {
 public:
  Call(const OpFacts& facts, c10::OperatorHandle op, c10::DispatchKeySet keys, c10::DispatchKey key,
       c10::Stack& stack)
      : facts_(&facts), op_(std::move(op)), keys_(keys), key_(key), stack_(&stack) {}

  [[nodiscard]] const OpFacts& facts() const { return *facts_; }
  [[nodiscard]] const c10::OperatorHandle& op() const { return op_; }
  [[nodiscard]] at::DeviceType device() const {
    return key_ == c10::DispatchKey::AutocastCPU ? at::kCPU : at::kCUDA;
  }

  [[nodiscard]] std::span<c10::IValue> arguments() const {
    return std::span(*stack_).last(facts_->roles.size());
  }
  // None if the op has no argument of that name.
  [[nodiscard]] const c10::IValue& argument(std::string_view name) const;
  // Whether the caller has passed a `dtype` for the result.
  [[nodiscard]] bool has_dtype_argument() const {
    return facts_->dtype_argument && !arguments()[*facts_->dtype_argument].isNone();
  }
  // Whether it is a look-up in an embedding with `sparse=True`.
  [[nodiscard]] bool has_sparse_gradient() const {
    return facts_->sparse_argument && arguments()[*facts_->sparse_argument].toBool();
  }
  [[nodiscard]] std::span<c10::IValue> results() const {
    return std::span(*stack_).last(op_.schema().returns().size());
  }

  // Runs the op as it now stands. Nothing that it calls is cast.
  void run();

  // The same, but the ops that it calls may take their routes.
  void run_in_parts();

  // Ends the call with results that were computed another way.
  void finish(c10::ArrayRef<at::Tensor> results);

 private:
  [[nodiscard]] c10::DispatchKeySet keys_after_autocast() const;

  const OpFacts* facts_;
  c10::OperatorHandle op_;
  c10::DispatchKeySet keys_;
  c10::DispatchKey key_;
  c10::Stack* stack_;
};

// Calls `visit` with each defined tensor in `value`, which may be a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// Replaces each tensor in `value`, defined or not. A list is copied first: the caller may own it.
template <class Map>
void map_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, map(list.get(i).toTensor()));
    }
    value = list;
  }
}

}  // namespace mezzo
