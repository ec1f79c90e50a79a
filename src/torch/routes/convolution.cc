#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include "torch/routes/convolution_methods.h"
#include "torch/routes/functions.h"
#include "torch/routes/native.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

struct Plan {
  Geometry geometry;
  std::vector<int64_t> bias_shape;  // Empty without a bias.
  const ConvolutionMethod* method = nullptr;
  at::MemoryFormat format = at::MemoryFormat::Contiguous;
};

// Nothing for what is rare, or a mistake for PyTorch to report.
std::optional<at::DimVector> output_shape(const at::Tensor& input, const at::Tensor& weight,
                                          const Plan& plan) {
  const Geometry& g = plan.geometry;
  if (g.transposed || input.dim() != 4 || weight.dim() != 4 || input.numel() == 0 ||
      weight.numel() == 0 || weight.scalar_type() != input.scalar_type() || g.stride.size() != 2 ||
      g.padding.size() != 2 || g.dilation.size() != 2 ||
      input.size(1) != weight.size(1) * g.groups ||
      !(plan.bias_shape.empty() || plan.bias_shape == std::vector{weight.size(0)})) {
    return std::nullopt;
  }
  at::DimVector shape = {input.size(0), weight.size(0)};
  for (int64_t axis = 0; axis < 2; ++axis) {
    const int64_t room = input.size(2 + axis) + (2 * g.padding[axis]) -
                         (g.dilation[axis] * (weight.size(2 + axis) - 1));
    if (room < 1 || g.stride[axis] < 1 || g.dilation[axis] < 1 || g.padding[axis] < 0) {
      return std::nullopt;
    }
    shape.push_back(((room - 1) / g.stride[axis]) + 1);
  }
  return shape;
}

ConvolutionTensors dense(const at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& output, const Plan& plan) {
  return {.input = input.contiguous(plan.format),
          .weight = weight.contiguous(),
          .output = output.contiguous(plan.format),
          .channels_last = plan.format == at::MemoryFormat::ChannelsLast};
}

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    Plan& plan) {
  const Geometry& g = plan.geometry;
  const std::optional<at::DimVector> shape = output_shape(input, weight, plan);
  if (shape && is_on_host(input) && is_on_host(weight) && (!bias.defined() || is_on_host(bias))) {
    plan.method = find_method(input, weight, g);
  }
  if (!shape || plan.method == nullptr) {
    return at::convolution(widen(input), widen(weight), widen(bias), g.stride, g.padding,
                           g.dilation, g.transposed, g.output_padding, g.groups)
        .to(input.scalar_type());
  }
  RECORD_FUNCTION("mezzo::convolution", {});
  // As in PyTorch, either one's layout asks for it.
  plan.format = weight.suggest_memory_format() == at::MemoryFormat::ChannelsLast
                    ? at::MemoryFormat::ChannelsLast
                    : input.suggest_memory_format();
  at::Tensor output = at::empty(*shape, input.options(), plan.format);
  plan.method->write_output(dense(input, weight, output, plan), g,
                            bias.defined() ? widen(bias).contiguous() : bias);
  return output;
}

// Of the input, the weight and the bias. The engine rounds each to its own type.
variable_list differentiate_by_method(const ConvolutionTensors& given, const Plan& plan,
                                      std::array<bool, 3> needed) {
  RECORD_FUNCTION("mezzo::convolution_backward", {});
  variable_list results(3);
  if (needed[0]) {
    ConvolutionTensors tensors = given;
    tensors.input = results[0] = at::empty(given.input.sizes(), given.input.options(), plan.format);
    plan.method->write_input(tensors, plan.geometry);
  }
  if (needed[1]) {
    ConvolutionTensors tensors = given;
    tensors.weight = results[1] = at::empty(given.weight.sizes(), at::kFloat);
    plan.method->write_weight(tensors, plan.geometry);
  }
  if (needed[2]) results[2] = given.output.sum({0, 2, 3}, /*keepdim=*/false, at::kFloat);
  return results;
}

struct Convolution : Function<Convolution> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            Plan* plan) {
    at::Tensor output = convolve(input, weight, bias.value_or(at::Tensor()), *plan);
    save_typed(context, {input, weight});
    save_notes(context, *plan);
    return output;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const Plan& plan = saved_notes<Plan>(context);
    const std::array needed = {context->needs_input_grad(0), context->needs_input_grad(1),
                               !plan.bias_shape.empty() && context->needs_input_grad(2)};
    if (plan.method != nullptr && !needs_formula(gradients)) {
      variable_list results =
          differentiate_by_method(dense(saved[0], saved[1], gradients[0], plan), plan, needed);
      results.emplace_back();
      return results;
    }
    const Geometry& g = plan.geometry;
    const auto [input, weight, bias] = at::convolution_backward(
        widen(gradients[0]), widen(saved[0]), widen(saved[1]), plan.bias_shape, g.stride, g.padding,
        g.dilation, g.transposed, g.output_padding, g.groups, needed);
    return {input, weight, bias, {}};
  }
};

}  // namespace

void run_convolution(Call& call) {
  const bool is_sound = convolves_natively(call);
  if (is_sound && leaves_product_to_torch(call)) {
    call.run();
    return;
  }
  const std::span<c10::IValue> a = call.arguments();
  const std::optional<at::Tensor> bias = optional_tensor(a[2]);
  if (!allows_functions(call)) {
    run_between_casts(call);
    return;
  }
  Plan plan = {.geometry = {.stride = a[3].toIntVector(),
                            .padding = a[4].toIntVector(),
                            .dilation = a[5].toIntVector(),
                            .transposed = a[6].toBool(),
                            .output_padding = a[7].toIntVector(),
                            .groups = a[8].toInt()},
               .bias_shape = bias ? bias->sizes().vec() : std::vector<int64_t>()};
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& weight = a[1].toTensor();
  if (is_sound && (!output_shape(input, weight, plan) ||
                   find_method(input, weight, plan.geometry) == nullptr)) {
    call.run();
    return;
  }
  run_with_functions(call, [&](auto /*arguments*/) {
    return autograd_records() ? Convolution::apply(input, weight, bias, &plan)
                              : convolve(input, weight, bias.value_or(at::Tensor()), plan);
  });
}

}  // namespace mezzo
