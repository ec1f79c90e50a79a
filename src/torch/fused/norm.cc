#include "kernels/nn/norm.h"

#include <ATen/ops/empty.h>

#include <limits>
#include <numeric>

#include "torch/fused/fused.h"
#include "torch/fused/norm_function.h"

namespace mezzo {
namespace {

// A layer norm, or without `centers` an RMS norm.
struct RowNorm {
  std::vector<int64_t> shape;
  double epsilon;
  bool centers;

  [[nodiscard]] kernels::Norm problem(const NormOperands& operands) const {
    return {.input = const_span(operands.input),
            .width = static_cast<size_t>(c10::multiply_integers(shape)),
            .weight = floats_or_null(operands.weight),
            .bias = floats_or_null(operands.bias),
            .epsilon = static_cast<float>(epsilon),
            .centers = centers};
  }

  [[nodiscard]] at::Tensor normalize(const NormOperands& operands) const {
    at::Tensor output = at::empty(operands.input.sizes(), operands.input.options());
    kernels::normalize(problem(operands), output.mutable_data_ptr(), torch_threads());
    return output;
  }

  [[nodiscard]] variable_list differentiate(const NormOperands& operands,
                                            const at::Tensor& gradient) const {
    return operands.gradients(shape, [&](const kernels::NormGradients& results) {
      kernels::normalize_backward(problem(operands), gradient.const_data_ptr(), results,
                                  torch_threads());
    });
  }

  [[nodiscard]] at::Tensor by_formula(const variable_list& tensors) const {
    std::vector<int64_t> axes(shape.size());
    std::iota(axes.begin(), axes.end(), -std::ssize(axes));
    at::Tensor x = centers ? tensors[0].sub(tensors[0].mean(axes, true)) : tensors[0];
    x = x.mul(x.square().mean(axes, true).add(epsilon).rsqrt());
    if (tensors[1].defined()) x = x.mul(tensors[1]);
    return tensors[2].defined() ? x.add(tensors[2]) : x;
  }
};

// The arguments begin with (input, shape, weight).
bool fuse_norm(Call& call, const std::optional<at::Tensor>& bias, double epsilon, bool centers) {
  if (!fits_kernels(call)) return false;
  const at::Tensor& input = call.arguments()[0].toTensor();
  const std::optional<at::Tensor> weight = optional_tensor(call.arguments()[2]);
  const RowNorm settings = {
      .shape = call.arguments()[1].toIntVector(), .epsilon = epsilon, .centers = centers};
  const at::IntArrayRef shape = settings.shape;
  const auto fits = [&](const std::optional<at::Tensor>& parameter) {
    return !parameter || (parameter->sizes() == shape && find_dtype(parameter->scalar_type()));
  };
  if (!is_16_bit(input.scalar_type()) || input.numel() == 0 || shape.empty() ||
      shape.size() > input.sizes().size() ||
      input.sizes().slice(input.sizes().size() - shape.size()) != shape || !fits(weight) ||
      !fits(bias)) {
    return false;
  }
  finish_with(
      call, [&](auto /*arguments*/) { return Norm<RowNorm>::run(input, weight, bias, settings); });
  return true;
}

}  // namespace

// (input, shape, weight, bias, eps, cudnn_enable)
bool fuse_layer_norm(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  return fuse_norm(call, optional_tensor(a[3]), a[4].toDouble(), /*centers=*/true);
}

// (input, shape, weight, eps)
bool fuse_rms_norm(Call& call) {
  // PyTorch's result has its dimensions in the input's order, and the kernel's is contiguous.
  const at::Tensor& input = call.arguments()[0].toTensor();
  if (!fits_kernels(call) ||
      !(input.is_contiguous() || std::ranges::is_sorted(input.strides(), std::greater()))) {
    return false;
  }
  const std::optional<double> epsilon = call.arguments()[3].toOptional<double>();
  return fuse_norm(call, std::nullopt, epsilon.value_or(std::numeric_limits<float>::epsilon()),
                   /*centers=*/false);
}

}  // namespace mezzo
