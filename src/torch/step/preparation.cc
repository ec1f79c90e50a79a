#include "torch/step/preparation.h"

#include <ATen/ops/aminmax.h>

#include <algorithm>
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

// A tensor subclass, such as a quantized weight, has a storage format of its own.
bool is_convertible(const at::Tensor& weight) {
  return find_dtype(weight.scalar_type()) && weight.layout() == at::kStrided &&
         !weight.key_set().has(c10::DispatchKey::Python);
}

at::ScalarType wanted_type(const ParameterUse& use, const Options& options) {
  const at::Tensor& weight = use.parameter->weight();
  if (!is_convertible(weight)) return weight.scalar_type();
  if (options.level == Level::O0) return at::kFloat;
  if (options.level == Level::O1) return weight.requires_grad() ? at::kFloat : weight.scalar_type();
  if (!weight.requires_grad() && weight.scalar_type() == at::kFloat &&
      is_constant(use.classes, use.path, weight.sizes())) {
    return at::kFloat;
  }
  return scalar_type(
      weight_type(options.policy, options.dtype, use.classes, use.path, weight.dim()));
}

bool are_16_bit(const Parameters& group) {
  const at::ScalarType type = group[0]->weight().scalar_type();
  const auto has_it = [&](const auto& each) { return each->weight().scalar_type() == type; };
  return is_16_bit(type) && std::ranges::all_of(group, has_it);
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

void convert_weights(std::span<const ParameterUse> uses, const Options& options,
                     Retyping& retyping) {
  const NoAutocast no_autocast;
  // A tied weight is fp32 if any of its uses is.
  std::unordered_map<const Parameter*, at::ScalarType> types;
  Parameters parameters;
  for (const ParameterUse& use : uses) {
    const at::ScalarType type = wanted_type(use, options);
    const auto [entry, added] = types.emplace(use.parameter.get(), type);
    if (type == at::kFloat) entry->second = type;
    if (added) parameters.push_back(use.parameter);
  }
  // Weights that share memory take their steps one after the other, and so need to be fp32.
  std::vector<Parameters> widened;
  for (Parameters& group : groups_sharing_memory(parameters)) {
    for (const auto& parameter : group) types.erase(parameter.get());
    const auto is_trained = [](const auto& each) { return each->weight().requires_grad(); };
    if (are_16_bit(group) && (options.level == Level::O0 || std::ranges::any_of(group, is_trained)))
      widened.push_back(std::move(group));
  }
  for (const ParameterUse& use : uses) {
    if (const auto found = types.find(use.parameter.get());
        found != types.end() && found->second == at::kHalf) {
      require_fp16_range(use.parameter->weight(), use.path);
    }
  }
  allocator::install();
  for (const Parameters& group : widened) retyping.widen_together(group);
  for (const ParameterUse& use : uses) {
    if (use.parameter->name().empty()) use.parameter->set_name(use.path);
    const auto found = types.find(use.parameter.get());
    if (found == types.end()) continue;
    // Sparse gradients are small, and PyTorch cannot add two of them in fp16.
    const bool widens = use.sparse && is_16_bit(found->second);
    retyping.convert(use.parameter, found->second,
                     widens ? std::optional(at::kFloat) : std::nullopt);
  }
}

void widen_weights(const Parameters& parameters, const Parameters& released, Retyping& retyping) {
  const Bookkeeping guard;
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : released) {
    const auto [values, multiplier] = parameter->gradient();
    const bool differs = multiplier != 1 || !values.is_same(parameter->weight().grad());
    gradients.push_back(values.defined() && differs ? widen(values).mul(multiplier) : at::Tensor());
  }
  for (const Parameters& group : groups_sharing_memory(parameters)) {
    if (are_16_bit(group)) retyping.widen_together(group);
  }
  for (const auto& parameter : parameters) {
    if (is_convertible(parameter->weight())) retyping.convert(parameter, at::kFloat, at::kFloat);
  }
  for (size_t i = 0; i < released.size(); ++i) retyping.release(released[i], gradients[i]);
}

}  // namespace mezzo
