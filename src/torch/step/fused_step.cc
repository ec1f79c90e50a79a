#include "torch/step/fused_step.h"

#include <ATen/core/grad_mode.h>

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

StateDtype wanted_moment_type(const StepControl& control, Parameter& parameter) {
  const bool is_rounded =
      is_16_bit(parameter.weight().scalar_type()) && !parameter.master().exact();
  return control.state_dtype().value_or(is_rounded ? StateDtype::bf16 : StateDtype::fp32);
}

FusedStep::FusedStep(const StepControl& control, size_t member, GradientCheck check)
    : control_(&control), member_(member), check_(std::move(check)) {}

void FusedStep::add(size_t index, const kernels::UpdateRule& rule, Moments& moments,
                    std::int64_t steps) {
  const at::NoGradGuard no_grad;
  Parameter& parameter = *control_->parameters(member_).at(index);
  const at::Tensor& weight = parameter.weight();
  kernels::Update update = {
      .rule = rule,
      .moment_type = kernels::bearable_type(rule, wanted_moment_type(*control_, parameter)),
      .step = steps + 1,
      .noise_key = control_->noise_key(member_, index)};
  const kernels::MomentList wanted = kernels::moments_of(rule);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted.at(i).is_used) continue;
    StoredMoment& moment = moments.at(i);
    if (moment.values.defined() && moment.values.sizes() != weight.sizes()) {
      throw InputError(c10::str("the optimizer's state for parameter ", index, " has shape ",
                                moment.values.sizes(), ", but the parameter has ", weight.sizes(),
                                "; after resizing a model, make a new optimizer"));
    }
    moment = stored_like(wanted.at(i), moment, weight, update.moment_type);
    if (moment.scales.defined()) {
      update.moments.at(i) = moment.values.mutable_data_ptr();
      update.scales.at(i) = moment.scales.mutable_data_ptr<float>();
    } else {
      update.moments.at(i) = mutable_span(moment.values).data;
    }
  }
  const auto [values, multiplier] = parameter.gradient();
  const at::Tensor gradient = laid_out_like(values, weight, values.scalar_type());
  update.gradient = {.values = const_span(gradient), .multiplier = multiplier * check_.clip};
  if (check_.deferred) update.clip = check_.deferred->clip().const_data_ptr<float>();
  update.weights = parameter.master().for_kernels(update.noise_key);
  updates_.add(weight.device(), update,
               {gradient, moments[0].values, moments[0].scales, moments[1].values,
                moments[1].scales, moments[2].values});
}

void FusedStep::run() { updates_.run(); }

}  // namespace mezzo
