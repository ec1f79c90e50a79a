#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include "torch/routes/convolution_methods.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/native.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

bool is_known(c10::SymIntArrayRef sizes) { return c10::asIntArrayRefSlowOpt(sizes).has_value(); }

int64_t output_channels(const at::Tensor& weight, const Geometry& g) {
  return g.transposed ? weight.size(1) * g.groups : weight.size(0);
}

// Less than 1 for a mistake.
c10::SymInt output_size(const c10::SymInt& input, int64_t taps, const Geometry& g, size_t axis) {
  const int64_t stride = g.stride[axis];
  if (stride < 1 || g.dilation[axis] < 1 || g.padding[axis] < 0) return 0;
  const int64_t margin = (g.dilation[axis] * (taps - 1)) - (2 * g.padding[axis]);
  if (g.transposed) {
    const int64_t more = g.output_padding[axis];
    return more < 0 || more >= stride ? 0 : ((input - 1) * stride) + margin + more + 1;
  }
  const c10::SymInt room = input - margin;
  return TORCH_GUARD_OR_FALSE(room.sym_gt(0)) ? ((room - 1) / stride) + 1 : 0;
}

// Nothing for what is rare, or a mistake for PyTorch to report.
std::optional<at::SymDimVector> output_shape(const at::Tensor& input, const at::Tensor& weight,
                                             const Geometry& g) {
  if (input.dim() != 4 || weight.dim() != 4 || !is_known(weight.sym_sizes()) ||
      !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_gt(0)) || weight.numel() == 0 ||
      weight.scalar_type() != input.scalar_type() || g.stride.size() != 2 ||
      g.padding.size() != 2 || g.dilation.size() != 2 ||
      (g.transposed && g.output_padding.size() != 2) ||
      !are_equal(input.sym_size(1), g.transposed ? weight.size(0) : weight.size(1) * g.groups)) {
    return std::nullopt;
  }
  at::SymDimVector shape = {input.sym_size(0), output_channels(weight, g)};
  for (int64_t axis = 2; axis < 4; ++axis) {
    shape.push_back(output_size(input.sym_size(axis), weight.size(axis), g, axis - 2));
    if (!TORCH_GUARD_OR_FALSE(shape.back().sym_gt(0))) return std::nullopt;
  }
  return shape;
}

bool has_method(const at::Tensor& input, const at::Tensor& weight,
                const std::optional<at::Tensor>& bias, const Geometry& geometry) {
  return output_shape(input, weight, geometry) &&
         (!bias ||
          (bias->dim() == 1 && are_equal(bias->sym_size(0), output_channels(weight, geometry)))) &&
         find_method(input, weight, geometry) != nullptr;
}

// What a method needs, from the arguments of the ops below.
struct Problem {
  Problem(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
          at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
          at::IntArrayRef output_padding, int64_t groups)
      : geometry{.stride = stride.vec(),
                 .padding = padding.vec(),
                 .dilation = dilation.vec(),
                 .transposed = transposed,
                 .output_padding = output_padding.vec(),
                 .groups = groups},
        method(find_method(input, weight, geometry)),
        format(layout_of_convolution(input, weight)) {
    TORCH_CHECK(method != nullptr, "mezzo has no kernel for this convolution");
  }

  [[nodiscard]] ConvolutionTensors dense(const at::Tensor& input, const at::Tensor& weight,
                                         const at::Tensor& output) const {
    return {.input = input.contiguous(format),
            .weight = weight.contiguous(),
            .output = output.contiguous(format),
            .channels_last = format == at::MemoryFormat::ChannelsLast};
  }

  Geometry geometry;
  const ConvolutionMethod* method;
  at::MemoryFormat format;
};

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
                       at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, int64_t groups,
                       const std::optional<at::Tensor>& bias) {
  const Problem problem(input, weight, stride, padding, dilation, transposed, output_padding,
                        groups);
  const std::optional<at::SymDimVector> shape = output_shape(input, weight, problem.geometry);
  TORCH_CHECK(shape, "the shapes of this convolution do not fit");
  at::Tensor output = at::empty_symint(*shape, input.options(), problem.format);
  if (output.is_meta()) return output;
  RECORD_FUNCTION("mezzo::convolution", {});
  const NoAutocast no_autocast;
  problem.method->write_output(problem.dense(input, weight, output), problem.geometry,
                               dense_fp32(bias.value_or(at::Tensor())));
  return output;
}

// Of the input and of the weight. One that is not needed is empty.
std::tuple<at::Tensor, at::Tensor> convolution_backward(
    const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
    at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, const at::Tensor& gradient, bool for_input,
    bool for_weight) {
  const Problem problem(input, weight, stride, padding, dilation, transposed, output_padding,
                        groups);
  const at::Tensor of_input =
      for_input ? at::empty_like(input, problem.format) : input.new_empty(0);
  const at::Tensor of_weight =
      for_weight
          ? weight.new_empty(weight.sizes(),
                             problem.method->rounds_weight ? weight.scalar_type() : at::kFloat)
          : weight.new_empty(0);
  if (of_input.is_meta()) return {of_input, of_weight};
  RECORD_FUNCTION("mezzo::convolution_backward", {});
  const NoAutocast no_autocast;
  const ConvolutionTensors given = problem.dense(input, weight, gradient);
  if (for_input) {
    ConvolutionTensors tensors = given;
    tensors.input = of_input;
    problem.method->write_input(tensors, problem.geometry);
  }
  if (for_weight) {
    ConvolutionTensors tensors = given;
    tensors.weight = of_weight;
    problem.method->write_weight(tensors, problem.geometry);
  }
  return {of_input, of_weight};
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  const std::string problem =
      "Tensor input, Tensor weight, int[] stride, int[] padding, int[] dilation, "
      "bool transposed, int[] output_padding, int groups";
  define_graph_op(library, "convolution(" + problem + ", Tensor? bias) -> Tensor",
                  torch::CppFunction(convolution));
  define_graph_op(library,
                  "convolution_backward(" + problem +
                      ", Tensor gradient, bool for_input, bool for_weight) -> (Tensor, Tensor)",
                  torch::CppFunction(convolution_backward));
}

struct Plan {
  Geometry geometry;
  std::vector<int64_t> bias_shape;  // Empty without a bias.
  bool has_method = false;

  template <auto kKernel>
  auto call(const char* op, const at::Tensor& input, const at::Tensor& weight,
            const auto&... rest) const {
    return call_graph_op<kKernel>(op, input, weight, geometry.stride, geometry.padding,
                                  geometry.dilation, geometry.transposed, geometry.output_padding,
                                  geometry.groups, rest...);
  }
};

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, const Plan& plan) {
  if (plan.has_method) return plan.call<convolution>("mezzo::convolution", input, weight, bias);
  const Geometry& g = plan.geometry;
  return at::convolution(widen(input), widen(weight), widen(bias.value_or(at::Tensor())), g.stride,
                         g.padding, g.dilation, g.transposed, g.output_padding, g.groups)
      .to(input.scalar_type());
}

struct Convolution : Function<Convolution> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Plan* plan) {
    save_typed(context, {input, weight});
    save_notes(context, *plan);
    return convolve(input, weight, bias, *plan);
  }

  // The engine rounds each gradient to its own type.
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    const Plan& plan = saved_notes<Plan>(context);
    const std::array needed = {context->needs_input_grad(0), context->needs_input_grad(1),
                               !plan.bias_shape.empty() && context->needs_input_grad(2)};
    if (plan.has_method && !graph_op_needs_formula(gradients)) {
      const auto [input, weight] = plan.call<convolution_backward>(
          "mezzo::convolution_backward", saved[0], saved[1], gradients[0], needed[0], needed[1]);
      return {needed[0] ? input : at::Tensor(),
              needed[1] ? weight : at::Tensor(),
              needed[2] ? gradients[0].sum({0, 2, 3}, /*keepdim=*/false, at::kFloat) : at::Tensor(),
              {}};
    }
    const Geometry& g = plan.geometry;
    const auto [input, weight, bias] = at::convolution_backward(
        widen(gradients[0]), widen(saved[0]), widen(saved[1]), plan.bias_shape, g.stride, g.padding,
        g.dilation, g.transposed, g.output_padding, g.groups, needed);
    return {input, weight, bias, {}};
  }
};

// (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups). Nothing
// where no function can run, or the call is traced and no method takes it.
std::optional<Plan> plan_of(const Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const bool reaches_methods = fits_graph_ops(call);
  const auto is_concrete = [&](size_t i) { return a[i].isIntList() || a[i].isInt(); };
  if (!(reaches_methods || allows_functions(call)) ||
      !std::ranges::all_of(std::array{3, 4, 5, 7, 8}, is_concrete)) {
    return std::nullopt;
  }
  const at::Tensor& weight = a[1].toTensor();
  const std::optional<at::Tensor> bias = optional_tensor(a[2]);
  Plan plan = {.geometry = {.stride = a[3].toIntVector(),
                            .padding = a[4].toIntVector(),
                            .dilation = a[5].toIntVector(),
                            .transposed = a[6].toBool(),
                            .output_padding = a[7].toIntVector(),
                            .groups = a[8].toInt()}};
  plan.has_method = reaches_methods && has_method(a[0].toTensor(), weight, bias, plan.geometry);
  if (!plan.has_method && is_traced(weight)) return std::nullopt;
  if (bias)
    plan.bias_shape =
        plan.has_method ? std::vector{output_channels(weight, plan.geometry)} : bias->sizes().vec();
  return plan;
}

}  // namespace

void run_convolution(Call& call) {
  const bool is_sound = convolves_natively(call);
  const std::optional<Plan> plan =
      is_sound && leaves_product_to_torch(call) ? std::nullopt : plan_of(call);
  if (is_sound && !(plan && plan->has_method)) {
    call.run();
  } else if (!plan) {
    run_between_casts(call);
  } else {
    finish_with(call, [&](std::span<c10::IValue> a) {
      const std::optional<at::Tensor> bias = optional_tensor(a[2]);
      return autograd_records() ? Convolution::apply(a[0].toTensor(), a[1].toTensor(), bias, &*plan)
                                : convolve(a[0].toTensor(), a[1].toTensor(), bias, *plan);
    });
  }
}

}  // namespace mezzo
