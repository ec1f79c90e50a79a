// batch_norm with the channels first, on mezzo's kernel.

#include "kernels/nn/batch_norm.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>

#include "torch/fused/fused.h"
#include "torch/fused/images.h"
#include "torch/fused/norm_function.h"

namespace mezzo {
namespace {

struct BatchNorm {
  double epsilon;
  bool trains;
  at::Tensor moments;  // A mean and a variance for each channel, which the forward pass may write.

  [[nodiscard]] kernels::ChannelMoments* channels() const {
    return static_cast<kernels::ChannelMoments*>(moments.mutable_data_ptr());
  }

  [[nodiscard]] kernels::BatchNorm problem(const NormOperands& operands) const {
    const at::Tensor& input = operands.input;
    return {.input = images_at(input.const_data_ptr(),
                               input.view({input.size(0), input.size(1), 1, -1})),
            .weight = floats_or_null(operands.weight),
            .bias = floats_or_null(operands.bias),
            .epsilon = static_cast<float>(epsilon),
            .trains = trains};
  }

  [[nodiscard]] at::Tensor normalize(const NormOperands& operands) const {
    RECORD_FUNCTION("mezzo::batch_norm", {});
    at::Tensor output = at::empty(operands.input.sizes(), operands.input.options());
    kernels::normalize(problem(operands), channels(), output.mutable_data_ptr(), torch_threads());
    return output;
  }

  [[nodiscard]] variable_list differentiate(const NormOperands& operands,
                                            const at::Tensor& gradient) const {
    RECORD_FUNCTION("mezzo::batch_norm_backward", {});
    return operands.gradients(moments.size(0), [&](const kernels::NormGradients& results) {
      kernels::normalize_backward(problem(operands), channels(), gradient.const_data_ptr(), results,
                                  torch_threads());
    });
  }

  [[nodiscard]] at::Tensor by_formula(const variable_list& tensors) const {
    const at::Tensor x = tensors[0].flatten(2);
    const at::DimVector axes = {0, 2};
    const at::Tensor centered = x.sub(trains ? x.mean(axes, true) : moments.narrow(1, 0, 1));
    const at::Tensor variance =
        trains ? centered.square().mean(axes, true) : moments.narrow(1, 1, 1);
    at::Tensor y = centered.mul(variance.add(epsilon).rsqrt());
    if (tensors[1].defined()) y = y.mul(tensors[1].unsqueeze(1));
    if (tensors[2].defined()) y = y.add(tensors[2].unsqueeze(1));
    return y.view(tensors[0].sizes());
  }
};

// (input, weight, bias, running_mean, running_var, training, momentum, eps)
bool is_ordinary_batch_norm(std::span<c10::IValue> a) {
  // Shorter planes go faster across the channels.
  constexpr int64_t kFewestPixels = 16;
  const at::Tensor& input = a[0].toTensor();
  if (!is_16_bit(input.scalar_type()) || input.dim() < 3 || input.numel() == 0 ||
      !input.is_contiguous() || input.suggest_memory_format() != at::MemoryFormat::Contiguous ||
      input.numel() < kFewestPixels * input.size(0) * input.size(1)) {
    return false;
  }
  const auto fits = [&](size_t i) {
    const std::optional<at::Tensor> tensor = optional_tensor(a[i]);
    const bool is_statistic = i > 2;
    return !tensor || (tensor->sizes() == input.sizes().slice(1, 1) &&
                       (is_statistic ? tensor->scalar_type() == at::kFloat &&
                                           tensor->is_contiguous() && !tensor->requires_grad()
                                     : find_dtype(tensor->scalar_type()).has_value()));
  };
  const bool has_mean = optional_tensor(a[3]).has_value();
  return std::ranges::all_of(std::array<size_t, 4>{1, 2, 3, 4}, fits) &&
         has_mean == optional_tensor(a[4]).has_value() && (has_mean || a[5].toBool());
}

// As in PyTorch, autograd is not told of the write.
void update_statistics(std::span<c10::IValue> a, const BatchNorm& settings) {
  const int64_t channels = settings.moments.size(0);
  const int64_t size = a[0].toTensor().numel() / channels;
  const double unbiasing = static_cast<double>(size) / static_cast<double>(size - 1);
  const auto move = [momentum = a[6].toDouble()](float& running, double latest) {
    running = static_cast<float>((momentum * latest) + ((1 - momentum) * running));
  };
  auto* means = a[3].toTensor().mutable_data_ptr<float>();
  auto* variances = a[4].toTensor().mutable_data_ptr<float>();
  for (int64_t i = 0; i < channels; ++i) {
    move(means[i], settings.channels()[i].mean);
    move(variances[i], settings.channels()[i].variance * unbiasing);
  }
}

}  // namespace

bool fuse_batch_norm(Call& call) {
  if (!fits_kernels(call) || !is_ordinary_batch_norm(call.arguments())) return false;
  finish_with(call, [&](std::span<c10::IValue> a) {
    const bool trains = a[5].toBool();
    const BatchNorm settings = {.epsilon = a[7].toDouble(),
                                .trains = trains,
                                .moments = trains
                                               ? at::empty({a[0].toTensor().size(1), 2}, at::kFloat)
                                               : at::stack({a[3].toTensor(), a[4].toTensor()}, 1)};
    at::Tensor output = Norm<BatchNorm>::run(a[0].toTensor(), optional_tensor(a[1]),
                                             optional_tensor(a[2]), settings);
    if (trains && optional_tensor(a[3])) update_statistics(a, settings);
    return output;
  });
  return true;
}

}  // namespace mezzo
