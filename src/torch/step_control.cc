#include "torch/step_control.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <unordered_set>

#include "kernels/gradients.h"
#include "mezzo/error.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

LossScale scaler_settings(const Options& options) {
  const bool needs_scale = options.dtype == Dtype::fp16 && options.level != Level::O0;
  return options.loss_scale.value_or(needs_scale ? LossScale{} : LossScale::fixed(1));
}

// In double precision, where no square of a finite number overflows.
at::Tensor general_sum_of_squares(const Gradient& gradient) {
  at::Tensor values = gradient.values.detach();
  if (values.is_sparse()) values = widen(values).coalesce();
  if (values.layout() != at::kStrided) values = values.values();
  if (values.is_complex()) values = values.abs();
  return at::linalg_vector_norm(values, 2, std::nullopt, false, at::kDouble)
      .mul(gradient.multiplier)
      .square();
}

double sum_of_squares(std::span<Parameter* const> parameters) {
  const NoAutocast no_autocast;
  std::vector<kernels::ScaledGradient> spans;
  std::unordered_map<at::Device, std::vector<at::Tensor>> others;
  for (const Parameter* parameter : parameters) {
    if (parameter->overflowed()) return std::numeric_limits<double>::infinity();
    const Gradient gradient = parameter->gradient();
    if (!gradient.values.defined()) continue;
    if (fits_span(gradient.values)) {
      spans.push_back({.values = const_span(gradient.values), .multiplier = gradient.multiplier});
    } else {
      others[gradient.values.device()].push_back(general_sum_of_squares(gradient));
    }
  }
  double sum = kernels::scan_gradients(spans, torch_threads());
  for (const auto& [device, sums] : others) sum += at::stack(sums).sum().item<double>();
  return sum;
}

std::vector<Parameter*> pointers_to(const Parameters& parameters) {
  std::vector<Parameter*> pointers;
  for (const auto& parameter : parameters) pointers.push_back(parameter.get());
  return pointers;
}

}  // namespace

StepControl::StepControl(const Options& options, size_t members)
    : scaler_(scaler_settings(options)),
      max_grad_norm_(options.max_grad_norm),
      grad_dtype_(options.grad_dtype),
      members_(members) {}

void StepControl::set_parameters(size_t member, Parameters parameters) {
  for (const auto& parameter : parameters) {
    if (grad_dtype_ == Dtype::fp32) parameter->use_fp32_gradients();
    parameter->watch();
  }
  members_.at(member).parameters = std::move(parameters);
}

void StepControl::add_backup(std::shared_ptr<BufferBackup> backup) {
  backups_.push_back(std::move(backup));
}

std::vector<Parameter*> StepControl::all_parameters() const {
  if (members_.size() == 1) return pointers_to(members_[0].parameters);
  std::vector<Parameter*> all;
  std::unordered_set<Parameter*> seen;
  for (const Member& member : members_) {
    for (const auto& parameter : member.parameters) {
      if (seen.insert(parameter.get()).second) all.push_back(parameter.get());
    }
  }
  return all;
}

void StepControl::adopt_gradients(std::span<Parameter* const> parameters) const {
  if (scales() && std::ranges::any_of(parameters, &Parameter::arrived_unscaled)) {
    throw TrainingError(
        "backward was called on a loss that was not scaled for this optimizer, so small gradients "
        "may have been lost. No step was taken. Clear the gradients, then call backward on what "
        "scale_loss yields (in C++, Optimizer::scale), naming every optimizer that the loss "
        "reaches");
  }
  for (Parameter* parameter : parameters) parameter->adopt_gradient(latest_scale_);
}

std::uint64_t StepControl::arrivals() const {
  std::uint64_t count = 0;
  for (const Parameter* parameter : all_parameters()) count += parameter->arrivals();
  return count;
}

void StepControl::expect_scale(double scale) {
  if (scale != 0) latest_scale_ = scale;
  for (Parameter* parameter : all_parameters()) parameter->expect_scale(scale);
}

Verdict StepControl::inspect() {
  expect_scale(0);  // A backward pass that threw did not say that it was over.
  const std::vector<Parameter*> parameters = all_parameters();
  adopt_gradients(parameters);
  const double norm = std::sqrt(sum_of_squares(parameters));
  // The constant is clip_grad_norm_'s.
  const double clip = max_grad_norm_ ? std::min(1.0, *max_grad_norm_ / (norm + 1e-6)) : 1;
  return {.finite = std::isfinite(norm), .norm = norm, .clip = clip};
}

void StepControl::conclude(size_t member, const Verdict& verdict) {
  verdict_ = verdict;
  judged_arrivals_ = arrivals();
  latest_scale_ = 1;
  ++steps_;
  scaler_.update(!verdict.finite);
  for (Member& other : members_) other.stepped = false;
  members_.at(member).stepped = true;
  for (const auto& backup : backups_) verdict.finite ? backup->clear() : backup->roll_back();
}

Verdict StepControl::judge(size_t member) {
  if (!members_.at(member).stepped) {
    adopt_gradients(pointers_to(parameters(member)));
    if (arrivals() == judged_arrivals_) {
      members_[member].stepped = true;
      return verdict_;
    }
  }
  conclude(member, inspect());
  return verdict_;
}

void StepControl::finish(size_t member) {
  forget_gradients(member);
  scaler_.require_progress();
}

void StepControl::forget_gradients(size_t member) {
  for (const auto& parameter : parameters(member)) parameter->settle();
}

std::vector<at::Tensor> StepControl::master_params(size_t member) {
  const std::vector<Parameter*> own = pointers_to(parameters(member));
  adopt_gradients(own);
  // Clipping by value would hide an overflow from the step.
  if (!std::isfinite(sum_of_squares(own))) {
    for (Parameter* parameter : own) parameter->mark_overflow();
  }
  std::vector<at::Tensor> tensors;
  tensors.reserve(own.size());
  for (Parameter* parameter : own) tensors.push_back(parameter->unscale());
  return tensors;
}

std::uint32_t StepControl::noise_key(size_t member, size_t index) const {
  return kernels::noise_key(steps_, (std::uint64_t{member} << 48) + index);
}

Stats StepControl::stats() const {
  return {.loss_scale = scaler_.scale(),
          .skipped = scaler_.state().skipped,
          .skipped_steps = scaler_.state().skipped_steps,
          .grad_norm = verdict_.norm};
}

void StepControl::restore(const State& state) {
  scaler_.restore(state.scaler);
  steps_ = state.steps;
  for (Member& member : members_) member.stepped = true;
  for (const auto& backup : backups_) backup->clear();
}

at::Tensor scale_loss(const at::Tensor& loss,
                      std::span<const std::shared_ptr<StepControl>> controls) {
  if (std::ranges::none_of(controls, &StepControl::scales)) return loss;
  double scale = std::numeric_limits<double>::infinity();
  for (const auto& control : controls) {
    if (control->scales()) scale = std::min(scale, control->stats().loss_scale);
  }
  const NoAutocast no_autocast;
  at::Tensor scaled = widen(loss).mul(scale);
  if (!scaled.requires_grad()) return scaled;
  // A hook and not the caller's word, so that calling backward on `loss` by mistake is noticed.
  const auto announce = [targets = std::vector<std::weak_ptr<StepControl>>(
                             controls.begin(), controls.end())](double value) {
    for (const auto& target : targets) {
      if (const auto control = target.lock()) control->expect_scale(value);
    }
  };
  scaled.register_hook([announce, scale](const at::Tensor& /*gradient*/) {
    announce(scale);
    torch::autograd::Engine::get_default_engine().queue_callback([announce] { announce(0); });
  });
  return scaled;
}

void require_checkpoint_version(std::int64_t version) {
  if (version >= 1 && version <= kCheckpointVersion) return;
  throw InputError(std::format(
      "the optimizer's checkpoint has format version {}, and this mezzo reads up to {}; {}",
      version, kCheckpointVersion,
      version < 1 ? "it is damaged, so load another" : "upgrade mezzo"));
}

}  // namespace mezzo
