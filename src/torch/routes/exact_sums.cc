// torch's kernels for these ops add into 16-bit totals, on a GPU with atomics. A row that is looked
// up 1,000 times would get a gradient of 256 in bf16.

#include <ATen/Context.h>
#include <ATen/ceil_div.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "torch/routes/functions.h"
#include "torch/routes/native.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

// Autograd itself gives the gradient the type of the input, in any layout.
struct Cast : Function<Cast> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& tensor,
                            at::ScalarType type) {
    return tensor.to(type);
  }

  static variable_list backward(AutogradContext* /*context*/, variable_list gradients) {
    return {gradients[0], {}};
  }
};

// Autograd rounds the node's result to the type of the op's input, once.
struct WidenGradient final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override {
    return {widen(gradients[0])};
  }
};

bool has_backward(const Call& call) {
  bool found = false;
  for (const c10::IValue& argument : call.arguments()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { found |= records_gradient(tensor); });
  }
  return found;
}

bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// A mask picks each element at most once.
bool may_repeat(const c10::IValue& indices) {
  bool repeats = false;
  for_each_tensor(indices, [&](const at::Tensor& index) {
    repeats |= index.scalar_type() != at::kBool && !is_one(index.sym_numel());
  });
  return repeats;
}

// As many as under a window of 3 by 3. Their sum in 16 bits is off by about one more rounding.
constexpr int64_t kFewAddends = 9;

// Whether an element may lie in more than a few windows. A pool's stride defaults to its window.
bool overlaps_much(const Call& call) {
  const std::vector<int64_t> window = call.argument("kernel_size").toIntVector();
  const c10::IValue& dilation = call.argument("dilation");
  const bool dilates = !dilation.isNone() && !std::ranges::all_of(dilation.toIntVector(), is_one);
  const std::vector<int64_t> strides = call.argument("stride").toIntVector();
  if (window.empty() || (strides.empty() && !dilates)) return false;
  const size_t axes = call.op().schema().arguments()[1].N().value_or(1);
  int64_t windows = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t stride = dilates ? 1 : std::max<int64_t>(strides[axis % strides.size()], 1);
    windows *= at::ceil_div(window[axis % window.size()], stride);
  }
  return windows > kFewAddends;
}

}  // namespace

void widen_gradient_of(const at::Tensor& result) {
  result.grad_fn()->add_pre_hook(std::make_unique<WidenGradient>());
}

void run_with_fp32_gradient(Call& call) {
  if (!has_backward(call) || !allows_functions(call)) {
    run_widened_for_backward(call);
    return;
  }
  call.run();
  widen_gradient_of(call.results()[0].toTensor());
}

void run_widened_for_backward(Call& call) {
  has_backward(call) ? run_between_casts(call) : call.run();
}

// (weight, indices, padding_idx, scale_grad_by_freq, sparse)
// The CPU's way would wait for the GPU to count the rows. A sparse gradient holds no sums.
void run_embedding_on_gpu(Call& call) {
  call.has_sparse_gradient() ? call.run() : run_with_fp32_gradient(call);
}

void run_embedding_bag(Call& call) {
  call.has_sparse_gradient() ? call.run() : run_widened_for_backward(call);
}

at::Tensor cast_for_sparse_gradient(const at::Tensor& tensor, at::ScalarType type) {
  return records_gradient(tensor) && is_untransformed(tensor) ? Cast::apply(tensor, type)
                                                              : tensor.to(type);
}

// (self, indices)
void run_index(Call& call) {
  may_repeat(call.arguments()[1]) ? run_widened_for_backward(call) : call.run();
}

// (self, dim, index). Picking one element of each row, as from logits, sums nothing.
void run_gather(Call& call) {
  const at::Tensor& index = call.arguments()[2].toTensor();
  const bool picks_one = call.arguments()[1].isInt() && index.dim() > 0 &&
                         is_one(index.sym_size(call.arguments()[1].toInt()));
  picks_one ? call.run() : run_with_fp32_gradient(call);
}

// (self, pad, mode). Reflecting adds at most three values in each dimension.
void run_pad(Call& call) {
  call.arguments()[2].toStringRef() == "replicate" ? run_widened_for_backward(call) : call.run();
}

void run_sliding_pool(Call& call) {
  has_backward(call) && overlaps_much(call) ? run_between_casts(call) : call.run();
}

void run_im2col(Call& call) { overlaps_much(call) ? run_with_fp32_gradient(call) : call.run(); }

// (self, output_size). Unless it enlarges, an element lies in at most two windows along each axis.
void run_adaptive_pool(Call& call) {
  const at::Tensor& input = call.arguments()[0].toTensor();
  const c10::ArrayRef<c10::IValue> sizes = call.arguments()[1].toListRef();
  bool enlarges = false;
  for (int64_t back = 1; back <= std::min<int64_t>(std::ssize(sizes), input.dim()); ++back) {
    const c10::SymInt size = sizes[sizes.size() - back].toSymInt();
    enlarges |= TORCH_GUARD_OR_FALSE(size.sym_gt(input.sym_size(-back)));
  }
  enlarges ? run_widened_for_backward(call) : call.run();
}

// (self, output_size). Global pooling has one window.
void run_adaptive_pool_on_gpu(Call& call) {
  const bool is_global = std::ranges::all_of(
      call.arguments()[1].toListRef(), [](const c10::IValue& n) { return is_one(n.toSymInt()); });
  is_global ? call.run() : run_widened_for_backward(call);
}

// (self, kernel_size, stride, padding, dilation). Windows that do not overlap sum nothing.
void run_max_pool3d_on_gpu(Call& call) {
  const std::vector<int64_t> stride = call.arguments()[2].toIntVector();
  const bool tiles = (stride.empty() || stride == call.arguments()[1].toIntVector()) &&
                     std::ranges::all_of(call.arguments()[4].toIntVector(), is_one);
  tiles ? call.run() : run_widened_for_backward(call);
}

void run_recurrence(Call& call) { recurs_natively(call) ? call.run() : run_recomputed(call); }

void run_recurrence_on_gpu(Call& call) {
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  const bool on_cudnn = at::globalContext().userEnabledCuDNN() && cuda.compiledWithCuDNN() &&
                        (call.arguments()[0].toTensor().scalar_type() == at::kHalf ||
                         cuda.supportsBFloat16RNNWithCuDNN());
  if (on_cudnn) {
    call.run();
  } else if (call.argument("train").toBool() && call.argument("dropout").toDouble() > 0) {
    run_between_casts(call);  // cuDNN keeps its own random state, so it cannot repeat a mask.
  } else {
    run_recomputed(call);
  }
}

void run_accumulation(Call& call) {
  const c10::FunctionSchema& schema = call.op().schema();
  const c10::IValue& accumulate = call.argument("accumulate");
  if (accumulate.isBool() && !accumulate.toBool()) {
    call.run();
    return;
  }
  const at::Tensor total = call.arguments()[0].toTensor();
  run_between_casts(call);
  if (!schema.is_mutable()) return;
  total.copy_(call.results()[0].toTensor());
  call.results()[0] = total;
}

}  // namespace mezzo
