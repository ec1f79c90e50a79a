#include "torch/step/fused_step.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/full_like.h>

#include <algorithm>

#include "mezzo/error.h"
#include "torch/tensors.h"

namespace mezzo {

bool can_fuse(const Parameters& parameters) {
  return std::ranges::all_of(parameters, [](const auto& parameter) {
    const at::Tensor gradient = parameter->gradient().values;
    const at::Tensor& weight = parameter->weight();
    return !gradient.defined() ||
           (fits_jobs(weight) && is_plain(gradient) && gradient.device() == weight.device() &&
            gradient.sizes() == weight.sizes() &&
            (gradient.scalar_type() == weight.scalar_type() ||
             gradient.scalar_type() == at::kFloat));
  });
}

at::ScalarType moment_type(Parameter& parameter) {
  const at::ScalarType type = parameter.weight().scalar_type();
  const std::optional<Dtype> dtype = find_dtype(type);
  return dtype ? scalar_type(kernels::moment_type(*dtype, parameter.master().exact())) : type;
}

FusedStep::FusedStep(const StepControl& control, size_t member, GradientCheck check)
    : control_(&control), member_(member), check_(std::move(check)) {}

void FusedStep::add(size_t index, const kernels::UpdateRule& rule, Moments& moments,
                    std::int64_t steps) {
  const at::NoGradGuard no_grad;
  Parameter& parameter = *control_->parameters(member_).at(index);
  const at::Tensor& weight = parameter.weight();
  kernels::Update update = {
      .rule = rule, .step = steps + 1, .noise_key = control_->noise_key(member_, index)};
  const at::ScalarType type = moment_type(parameter);
  const kernels::MomentList wanted = kernels::moments_of(rule);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted.at(i).is_used) continue;
    at::Tensor& moment = moments.at(i);
    if (moment.defined() && moment.sizes() != weight.sizes()) {
      throw InputError(c10::str("the optimizer's state for parameter ", index, " has shape ",
                                moment.sizes(), ", but the parameter has ", weight.sizes(),
                                "; after resizing a model, make a new optimizer"));
    }
    moment = moment.defined() ? laid_out_like(moment, weight, type)
                              : at::full_like(weight, wanted.at(i).initial_value, type);
    update.moments.at(i) = mutable_span(moment).data;
  }
  const auto [values, multiplier] = parameter.gradient();
  const at::Tensor gradient = laid_out_like(values, weight, values.scalar_type());
  update.gradient = {.values = const_span(gradient), .multiplier = multiplier * check_.clip};
  if (check_.deferred) update.clip = check_.deferred->clip().const_data_ptr<float>();
  update.weights = parameter.master().for_kernels(update.noise_key);
  updates_.add(weight.device(), update, {gradient, moments[0], moments[1], moments[2]});
}

void FusedStep::run() { updates_.run(); }

}  // namespace mezzo
