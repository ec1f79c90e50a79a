#include "torch/step/preparation.h"

#include <ATen/ops/aminmax.h>

#include <format>
#include <unordered_map>

#include "core/formats.h"
#include "core/loss_scaler.h"
#include "core/weight_type.h"
#include "mezzo/error.h"
#include "torch/allocator.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

at::ScalarType wanted_type(const ParameterUse& use, const Options& options) {
  const at::Tensor& weight = use.parameter->weight();
  // A tensor subclass, such as a quantized weight, has a storage format of its own.
  if (!find_dtype(weight.scalar_type()) || weight.layout() != at::kStrided ||
      weight.key_set().has(c10::DispatchKey::Python)) {
    return weight.scalar_type();
  }
  if (options.level == Level::O0) return at::kFloat;
  if (options.level == Level::O1) return weight.requires_grad() ? at::kFloat : weight.scalar_type();
  return scalar_type(
      weight_type(options.policy, options.dtype, use.classes, use.path, weight.dim()));
}

}  // namespace

void require_fp16_range(const at::Tensor& values, const std::string& path) {
  const at::Tensor weight = values.detach();
  if (weight.scalar_type() == at::kHalf || weight.is_meta() || weight.numel() == 0) return;
  const auto [low, high] = at::aminmax(weight);
  if (low.to(at::kHalf).isfinite().logical_and(high.to(at::kHalf).isfinite()).item<bool>()) return;
  const at::Tensor largest = weight.nan_to_num(0, 0, 0).abs().max();
  if (!largest.to(at::kHalf).isinf().item<bool>()) return;
  throw InputError(std::format(
      R"(the parameter "{0}" reaches {1:.4g}, and fp16 ends at 65504; use bf16, or keep it in fp32 )"
      R"(with a rule of scope "{0}" and class "fp32")",
      path, largest.item<double>()));
}

void validate(const Options& options) {
  require_16_bits(options.dtype);
  if (options.loss_scale) validate(*options.loss_scale);
  if (options.max_grad_norm && !(*options.max_grad_norm > 0)) {
    throw InputError(
        std::format("max_grad_norm must be above 0, but got {}; leave it out for no "
                    "clipping",
                    *options.max_grad_norm));
  }
  if (options.grad_dtype && options.grad_dtype != Dtype::fp32 &&
      options.grad_dtype != options.dtype) {
    throw InputError(
        std::format(R"(grad_dtype must be "fp32" or the same as dtype ("{}"), but got "{}")",
                    name_of(options.dtype), name_of(*options.grad_dtype)));
  }
}

void convert_weights(std::span<const ParameterUse> uses, const Options& options) {
  const NoAutocast no_autocast;
  // A tied weight is fp32 if any of its uses is.
  std::unordered_map<const Parameter*, at::ScalarType> types;
  for (const ParameterUse& use : uses) {
    const at::ScalarType type = wanted_type(use, options);
    const auto [entry, added] = types.emplace(use.parameter.get(), type);
    if (type == at::kFloat) entry->second = type;
  }
  for (const ParameterUse& use : uses) {
    if (types[use.parameter.get()] == at::kHalf)
      require_fp16_range(use.parameter->weight(), use.path);
  }
  allocator::install();
  for (const ParameterUse& use : uses) {
    if (use.parameter->name().empty()) use.parameter->set_name(use.path);
    use.parameter->master().convert(types[use.parameter.get()]);
    // They are small, and PyTorch cannot add two of them in fp16.
    if (use.sparse) use_fp32_gradients(use.parameter->weight());
  }
  allocator::trim_heap();
}

}  // namespace mezzo
