#pragma once

// For the files that define autograd functions.

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "torch/cast/call.h"
#include "torch/routes/routes.h"
#include "torch/tensors.h"

namespace mezzo {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

// Kernels below autograd call other ops with tensors that still say that they require gradients.
inline bool autograd_records() {
  return at::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

inline bool records_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && autograd_records();
}

inline bool in_transform() {
  const c10::DispatchKeySet transforms({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                        c10::DispatchKey::Tracer, c10::DispatchKey::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(transforms);
}

// A C++ autograd function is lost on torch.func, forward-mode AD, tracing and tensor subclasses.
inline bool is_untransformed(const at::Tensor& tensor) {
  return !in_transform() && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && !tensor._fw_grad(0).defined();
}

inline bool allows_functions(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && is_untransformed(tensor);
}

template <class Test>
bool all_tensors(const Call& call, const Test& test) {
  bool holds = true;
  for (const c10::IValue& argument : call.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { holds = holds && test(tensor); });
  }
  return holds;
}

inline bool allows_functions(const Call& call) {
  return all_tensors(call, [](const at::Tensor& tensor) { return allows_functions(tensor); });
}

// Whether mezzo's kernels, under a function, can take every tensor of the call.
inline bool fits_kernels(const Call& call) {
  return all_tensors(call,
                     [](const at::Tensor& t) { return allows_functions(t) && is_on_host(t); });
}

// See Note [Backward by formula].
inline bool needs_formula(const variable_list& gradients) {
  return at::GradMode::is_enabled() || !std::ranges::all_of(gradients, [](const at::Tensor& g) {
           return is_plain(g) && !g._fw_grad(0).defined();
         });
}

inline std::optional<at::Tensor> optional_tensor(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  return value.toTensor();
}

// Both pass an undefined tensor on.
inline at::Tensor dense_fp32(const at::Tensor& tensor) {
  return tensor.defined() ? widen(tensor).contiguous() : tensor;
}
inline const float* floats_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

// For tensors that a kernel will read: a saved-tensor hook may hand back another type.
inline void save_typed(AutogradContext* context, const variable_list& tensors) {
  std::vector<int64_t> types;
  for (const at::Tensor& tensor : tensors) {
    types.push_back(static_cast<int64_t>(tensor.scalar_type()));
  }
  context->saved_data["types"] = types;
  context->save_for_backward(tensors);
}

inline variable_list saved_typed(AutogradContext* context) {
  variable_list tensors = context->get_saved_variables();
  const c10::List<int64_t> types = context->saved_data["types"].toIntList();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) tensors[i] = tensors[i].to(static_cast<at::ScalarType>(types.get(i)));
  }
  return tensors;
}

template <class Notes>
struct SavedNotes : torch::CustomClassHolder {
  explicit SavedNotes(Notes notes) : notes(std::move(notes)) {}
  Notes notes;
};

// What backward needs beside tensors, which must go through save_for_backward.
template <class Notes>
void save_notes(AutogradContext* context, Notes notes) {
  context->saved_data["notes"] =
      c10::IValue::make_capsule(c10::make_intrusive<SavedNotes<Notes>>(std::move(notes)));
}

template <class Notes>
Notes& saved_notes(AutogradContext* context) {
  return static_cast<SavedNotes<Notes>&>(*context->saved_data["notes"].toCapsule()).notes;
}

// Ends the call with what `compute` makes of its arguments: unseen by autocast, and recorded only
// where an op would be.
template <class Compute>
void finish_with(Call& call, const Compute& compute) {
  const NoAutocast no_autocast;
  const at::AutoGradMode mode(autograd_records());
  call.finish(compute(call.arguments()));
}

// The same, but where no function can run, plain casts do.
template <class Compute>
void run_with_functions(Call& call, const Compute& compute) {
  allows_functions(call) ? finish_with(call, compute) : run_between_casts(call);
}

}  // namespace mezzo
