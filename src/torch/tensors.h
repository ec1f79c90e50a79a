#pragma once

// The bridge from ATen's tensors and threads to the kernels' spans.

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "core/formats.h"
#include "kernels/spans.h"

namespace mezzo {

constexpr at::ScalarType scalar_type(Dtype dtype) {
  switch (dtype) {
    case Dtype::fp16:
      return at::kHalf;
    case Dtype::bf16:
      return at::kBFloat16;
    case Dtype::fp32:
      break;
  }
  return at::kFloat;
}

// Nothing for the types that are never cast.
constexpr std::optional<Dtype> find_dtype(at::ScalarType type) {
  for (const Dtype dtype : kDtypes) {
    if (scalar_type(dtype) == type) return dtype;
  }
  return std::nullopt;
}

// For a tensor in fp32, fp16 or bf16.
Dtype dtype_of(const at::Tensor& tensor);

inline bool is_16_bit(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

// A tensor in fp32 if it has 16 bits, and otherwise itself.
at::Tensor widen(const at::Tensor& tensor);

// Whether a kernel on its device may read its memory: plain numbers, with no one watching the ops.
bool is_plain(const at::Tensor& tensor);

inline bool is_on_host(const at::Tensor& tensor) { return tensor.is_cpu() && is_plain(tensor); }

// On the host, in a type that the kernels know, and without gaps or overlap.
bool fits_span(const at::Tensor& tensor);

// Whether the same offset in memory is the same element in both.
bool same_layout(const at::Tensor& a, const at::Tensor& b);

// `tensor` in `type`, on the device of `model` and laid out like it; a copy only if need be.
at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& model, at::ScalarType type);

// A tensor in `memory` on the device of `model`. It is no view as far as autograd knows, and no op
// is dispatched for it.
at::Tensor placed_in(c10::Storage memory, at::ScalarType type, const at::Tensor& model,
                     at::IntArrayRef sizes, at::IntArrayRef strides, std::int64_t offset);
// The same, laid out like `model`.
inline at::Tensor placed_in(c10::Storage memory, at::ScalarType type, const at::Tensor& model,
                            std::int64_t offset) {
  return placed_in(std::move(memory), type, model, model.sizes(), model.strides(), offset);
}

// Whether anyone holds a weak reference to it, as every table of notes about memory does. So this
// spares most look-ups.
inline bool is_watched(const c10::Storage& memory) {
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(memory.unsafeGetStorageImpl());
  const bool has_watchers = borrowed.weak_use_count() > 1;
  borrowed.release();
  return has_watchers;
}

kernels::ConstSpan const_span(const at::Tensor& tensor);
kernels::Span mutable_span(const at::Tensor& tensor);

kernels::Threads torch_threads();

// While it lives, neither mezzo nor torch.autocast sees the ops on this thread.
struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

// For work on mezzo's own tensors, whatever modes the caller is in.
struct Bookkeeping {
  explicit Bookkeeping(bool on_inference_tensors = false) : inference(on_inference_tensors) {}

  c10::InferenceMode inference;
  at::NoGradGuard no_grad;
  NoAutocast no_autocast;
};

}  // namespace mezzo
