#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "torch/functions.h"
#include "torch/routes.h"

namespace mezzo {
namespace {

struct Geometry {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  bool transposed;
  std::vector<int64_t> output_padding;
  int64_t groups;
  std::vector<int64_t> bias_shape;  // Empty without a bias.
};

struct Convolution : Function<Convolution> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Geometry* geometry) {
    context->save_for_backward({input, weight});
    save_notes(context, *geometry);
    const Geometry& g = *geometry;
    const at::Tensor output =
        at::convolution(widen(input), widen(weight), widen(bias.value_or(at::Tensor())), g.stride,
                        g.padding, g.dilation, g.transposed, g.output_padding, g.groups);
    return output.to(input.scalar_type());
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const Geometry& g = saved_notes<Geometry>(context);
    const auto [input, weight, bias] = at::convolution_backward(
        widen(gradients[0]), widen(saved[0]), widen(saved[1]), g.bias_shape, g.stride, g.padding,
        g.dilation, g.transposed, g.output_padding, g.groups,
        {context->needs_input_grad(0), context->needs_input_grad(1),
         !g.bias_shape.empty() && context->needs_input_grad(2)});
    // The engine rounds each to the type of its input.
    return {input, weight, bias, {}};
  }
};

}  // namespace

void run_convolution_widened(Call& call) {
  run_with_functions(call, [](std::span<c10::IValue> a) {
    const std::optional<at::Tensor> bias = optional_tensor(a[2]);
    const Geometry geometry = {.stride = a[3].toIntVector(),
                               .padding = a[4].toIntVector(),
                               .dilation = a[5].toIntVector(),
                               .transposed = a[6].toBool(),
                               .output_padding = a[7].toIntVector(),
                               .groups = a[8].toInt(),
                               .bias_shape = bias ? bias->sizes().vec() : std::vector<int64_t>()};
    return Convolution::apply(a[0].toTensor(), a[1].toTensor(), bias, &geometry);
  });
}

}  // namespace mezzo
