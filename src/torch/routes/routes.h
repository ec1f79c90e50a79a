#pragma once

// Ways to run a call whose data has 16 bits. Each returns results in the type of its first
// floating argument. See Note [The widened route].

#include <ATen/core/Tensor.h>

namespace mezzo {

class Call;

// The type of the first floating argument.
at::ScalarType data_type(const Call& call);

// Any op, composed of others that have routes.
void run_in_parts(Call& call);

// Any op, in fp32 between ordinary casts. Saves fp32 tensors, but works under every transform.
void run_between_casts(Call& call);

// Any op without side effects, in fp32. Saves only its inputs, and runs again in backward.
void run_recomputed(Call& call);

void run_product_widened(Call& call);  // mm, bmm, addmm and baddbmm
void run_flash_attention_widened(Call& call);
void run_math_attention_widened(Call& call);

// On oneDNN where that is sound, and otherwise widened. See native.h.
void run_convolution(Call& call);
void run_recurrence(Call& call);

// lstm, gru and the plain RNNs: on cuDNN if that takes the type, and otherwise in fp32.
void run_recurrence_on_gpu(Call& call);

// Norms whose weights and their gradients stay in fp32. They save their input in 16 bits.
void run_layer_norm(Call& call);
void run_group_norm(Call& call);
void run_rms_norm_on_gpu(Call& call);
void run_fused_rms_norm(Call& call);

// These differ from the op's own kernel only in backward, where they sum in fp32.
void run_with_fp32_gradient(Call& call);    // Any op whose backward takes its gradient's type.
void run_widened_for_backward(Call& call);  // Any other op: between casts, if it has a backward.
void run_embedding(Call& call);
void run_embedding_on_gpu(Call& call);
void run_embedding_bag(Call& call);
void run_index(Call& call);
void run_gather(Call& call);
void run_pad(Call& call);
void run_adaptive_pool(Call& call);
void run_adaptive_pool_on_gpu(Call& call);
void run_sliding_pool(Call& call);
void run_max_pool3d_on_gpu(Call& call);
void run_im2col(Call& call);

// Any op that adds into its first argument, in place or not. Sums in fp32.
void run_accumulation(Call& call);

// Hands the node that has made `result` its gradient in fp32.
void widen_gradient_of(const at::Tensor& result);

// Does that from now on for `unfold` and `as_strided`, which as views have no class and no route.
void watch_overlapping_views();

// Makes autograd add up in fp32 the gradients of each 16-bit tensor that a pass uses many times.
void gather_repeated_uses(Call& call);
// The same for one operand of an op that is not in the dispatcher, which takes the result instead.
at::Tensor count_use(const at::Tensor& tensor);

// As `tensor.to(type)`, whose backward would refuse a gradient in another layout than the tensor's.
at::Tensor cast_for_sparse_gradient(const at::Tensor& tensor, at::ScalarType type);

}  // namespace mezzo
