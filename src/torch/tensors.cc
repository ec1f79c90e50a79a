#include "torch/tensors.h"

#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_like.h>

namespace mezzo {

Dtype dtype_of(const at::Tensor& tensor) {
  if (const auto dtype = find_dtype(tensor.scalar_type())) return *dtype;
  TORCH_INTERNAL_ASSERT(false, "no kernel takes ", tensor.scalar_type());
}

at::Tensor widen(const at::Tensor& tensor) {
  return tensor.defined() && is_16_bit(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !at::isTensorSubclassLike(tensor) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

bool fits_span(const at::Tensor& tensor) {
  return find_dtype(tensor.scalar_type()) && is_on_host(tensor) &&
         tensor.is_non_overlapping_and_dense();
}

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.device() != b.device()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return false;
  }
  return true;
}

at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& model, at::ScalarType type) {
  if (tensor.scalar_type() == type && same_layout(tensor, model)) return tensor;
  return at::empty_like(model, type).copy_(tensor);
}

at::Tensor placed_in(c10::Storage memory, at::ScalarType type, const at::Tensor& model,
                     at::IntArrayRef sizes, at::IntArrayRef strides, std::int64_t offset) {
  const c10::DispatchKeySet keys(model.options().computeDispatchKey());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(memory), keys,
                                                               c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

kernels::ConstSpan const_span(const at::Tensor& tensor) {
  return {.data = tensor.const_data_ptr(),
          .size = static_cast<size_t>(tensor.numel()),
          .dtype = dtype_of(tensor)};
}

kernels::Span mutable_span(const at::Tensor& tensor) {
  // Autograd must know of the write, as it would of an in-place op.
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  return {.data = tensor.mutable_data_ptr(),
          .size = static_cast<size_t>(tensor.numel()),
          .dtype = dtype_of(tensor)};
}

kernels::Threads torch_threads() {
  return {.count = static_cast<size_t>(at::get_num_threads()),
          .run = [](size_t workers, const std::function<void()>& work) {
            at::parallel_for(0, static_cast<int64_t>(workers), 1, [&](int64_t begin, int64_t end) {
              for (int64_t i = begin; i < end; ++i) work();
            });
          }};
}

}  // namespace mezzo
