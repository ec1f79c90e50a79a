#include "kernels/nn/norm.h"

#include <ATen/ops/empty.h>

#include <limits>
#include <numeric>

#include "torch/fused/fused.h"
#include "torch/routes/recomputation.h"

namespace mezzo {
namespace {

struct NormSettings {
  std::vector<int64_t> shape;
  double epsilon;
  bool centers;
};

// The kernel's view of (input, weight, bias), with the copies that it points into.
struct Operands {
  Operands(const variable_list& tensors, const NormSettings& settings)
      : input(tensors[0].contiguous()),
        weight(dense_fp32(tensors[1])),
        bias(dense_fp32(tensors[2])),
        norm{.input = const_span(input),
             .width = static_cast<size_t>(c10::multiply_integers(settings.shape)),
             .weight = weight.defined() ? weight.const_data_ptr<float>() : nullptr,
             .bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr,
             .epsilon = static_cast<float>(settings.epsilon),
             .centers = settings.centers} {}

  static at::Tensor dense_fp32(const at::Tensor& tensor) {
    return tensor.defined() ? widen(tensor).contiguous() : tensor;
  }

  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  kernels::Norm norm;
};

at::Tensor normalize(const variable_list& tensors, const NormSettings& settings) {
  const Operands operands(tensors, settings);
  at::Tensor output = at::empty(operands.input.sizes(), operands.input.options());
  kernels::normalize(operands.norm, output.mutable_data_ptr(), torch_threads());
  return output;
}

at::Tensor norm_by_formula(const variable_list& tensors, const NormSettings& settings) {
  std::vector<int64_t> axes(settings.shape.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(axes));
  at::Tensor x = settings.centers ? tensors[0].sub(tensors[0].mean(axes, true)) : tensors[0];
  x = x.mul(x.square().mean(axes, true).add(settings.epsilon).rsqrt());
  if (tensors[1].defined()) x = x.mul(tensors[1]);
  return tensors[2].defined() ? x.add(tensors[2]) : x;
}

variable_list norm_by_kernel(const variable_list& tensors, const NormSettings& settings,
                             const at::Tensor& gradient) {
  const Operands operands(tensors, settings);
  variable_list results = {at::empty(operands.input.sizes(), operands.input.options()),
                           at::empty(settings.shape, at::kFloat),
                           at::empty(settings.shape, at::kFloat)};
  kernels::normalize_backward(operands.norm, gradient.contiguous().const_data_ptr(),
                              {.input = results[0].mutable_data_ptr(),
                               .weight = results[1].mutable_data_ptr<float>(),
                               .bias = results[2].mutable_data_ptr<float>()},
                              torch_threads());
  for (size_t i = 1; i < results.size(); ++i) {
    if (!tensors[i].defined()) results[i].reset();
  }
  return results;
}

struct Norm : Function<Norm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const NormSettings* settings) {
    const variable_list tensors = {input, weight.value_or(at::Tensor()),
                                   bias.value_or(at::Tensor())};
    save_typed(context, tensors);
    save_notes(context, *settings);
    return normalize(tensors, *settings);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const NormSettings& settings = saved_notes<NormSettings>(context);
    const auto formula = [&](const variable_list& in) {
      return variable_list{norm_by_formula(in, settings)};
    };
    variable_list results = needs_formula(gradients)
                                ? differentiate(formula, context, saved, gradients)
                                : norm_by_kernel(saved, settings, gradients[0]);
    results.emplace_back();
    return results;
  }
};

// The arguments begin with (input, shape, weight).
bool fuse_norm(Call& call, const std::optional<at::Tensor>& bias, double epsilon, bool centers) {
  if (!fits_kernels(call)) return false;
  const at::Tensor& input = call.arguments()[0].toTensor();
  const std::optional<at::Tensor> weight = optional_tensor(call.arguments()[2]);
  const NormSettings settings = {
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
  run_with_functions(call, [&](auto /*arguments*/) {
    return autograd_records()
               ? Norm::apply(input, weight, bias, &settings)
               : normalize({input, weight.value_or(at::Tensor()), bias.value_or(at::Tensor())},
                           settings);
  });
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
