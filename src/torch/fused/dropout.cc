#include "torch/fused/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>

#include <mutex>

#include "torch/fused/fused.h"
#include "torch/routes/functions.h"

namespace mezzo {
namespace {

struct Mask {
  kernels::Dropout dropout;
  at::DimVector strides;
};

struct Dropout : Function<Dropout> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Mask* mask) {
    save_notes(context, *mask);
    at::Tensor output = at::empty_strided(input.sizes(), mask->strides, input.options());
    const at::Tensor source = same_layout(input, output) ? input : output.copy_(input);
    kernels::drop(mask->dropout, const_span(source), output.mutable_data_ptr(), torch_threads());
    return output;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const Mask& mask = saved_notes<Mask>(context);
    return {dropped(gradients[0], mask.dropout, mask.strides), {}};
  }
};

}  // namespace

bool draws_own_mask(double probability, int64_t elements) {
  constexpr int64_t kFewest = int64_t{1} << 14;
  return probability > 0 && probability < 1 && elements >= kFewest;
}

kernels::Dropout draw_dropout(double probability) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return {.probability = probability, .key = generator.get<at::CPUGeneratorImpl>()->random64()};
}

at::Tensor dropped(const at::Tensor& tensor, const kernels::Dropout& dropout,
                   at::IntArrayRef strides) {
  if (allows_functions(tensor) && is_on_host(tensor)) {
    const Mask mask = {.dropout = dropout, .strides = at::DimVector(strides)};
    return Dropout::apply(tensor, &mask);
  }
  // Made past the dispatcher, so that it is plain memory under any mode or transform.
  const at::Tensor factors = at::detail::empty_strided_cpu(tensor.sizes(), strides, at::kFloat);
  std::fill_n(factors.mutable_data_ptr<float>(), factors.numel(), 1.0F);
  kernels::drop(dropout, const_span(factors), factors.mutable_data_ptr(), torch_threads());
  return tensor.mul(factors).to(tensor.scalar_type());
}

// (input, probability, train)
bool fuse_dropout(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const at::Tensor& input = a[0].toTensor();
  if (!a[2].toBool() || !fits_kernels(call) || !find_dtype(input.scalar_type()) ||
      !draws_own_mask(a[1].toDouble(), input.numel())) {
    return false;
  }
  run_with_functions(call, [&](auto /*arguments*/) {
    return dropped(input, draw_dropout(a[1].toDouble()),
                   input.is_non_overlapping_and_dense()
                       ? input.strides().vec()
                       : at::infer_dense_strides(input.sizes(), input.strides()));
  });
  return true;
}

}  // namespace mezzo
