#include "torch/step_control.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <ranges>
#include <unordered_set>

#include "mezzo/error.h"
#include "torch/devices.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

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

bool has_overflowed(const Parameters& parameters) {
  return !std::isfinite(sum_of_squares(parameters).item<double>());
}

// Whether they have gradients, but only ones that a step has used already.
bool is_spent(const Parameters& parameters) {
  const auto has_gradient = [](const auto& p) { return p->gradient().values.defined(); };
  return std::ranges::none_of(parameters, &Parameter::pending) &&
         std::ranges::any_of(parameters, has_gradient);
}

// The last ones come first: an overflow spreads from its source towards the model's inputs.
std::string name_overflowed(const Parameters& parameters) {
  constexpr size_t kMostNames = 5;
  std::string names;
  size_t count = 0;
  for (size_t i = parameters.size(); i-- > 0;) {
    if (!has_overflowed({parameters[i]}) || count++ >= kMostNames) continue;
    const std::string& name = parameters[i]->name();
    names += std::format("{}{}", count > 1 ? ", " : ": ",
                         name.empty() ? std::format("number {}", i) : name);
  }
  return std::format("{} of {} parameters{}{}", count, parameters.size(), names,
                     count > kMostNames ? " and more" : "");
}

void require_scaled(const Parameters& parameters) {
  if (std::ranges::none_of(parameters, &Parameter::arrived_unscaled)) return;
  throw TrainingError(
      "backward was called on a loss that was not scaled for this optimizer, so small gradients "
      "may have been lost. No step was taken. Clear the gradients, then call backward on what "
      "scale_loss yields (in C++, Optimizer::scale), naming every optimizer that the loss reaches");
}

// The reducers finish in callbacks of their own, and that of a static graph queues one more.
void queue_after_reducers(std::function<void()> callback, int rounds = 2) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [callback = std::move(callback), rounds] {
        rounds == 0 ? callback() : queue_after_reducers(callback, rounds - 1);
      });
}

}  // namespace

at::Tensor sum_of_squares(const Parameters& parameters) {
  const NoAutocast no_autocast;
  std::unordered_map<at::Device, std::vector<kernels::ScaledGradient>> spans;
  std::unordered_map<at::Device, std::vector<at::Tensor>> others;
  for (const auto& parameter : parameters) {
    if (parameter->overflowed()) return at::scalar_tensor(INFINITY, at::kDouble);
    const Gradient gradient = parameter->gradient();
    if (!gradient.values.defined()) continue;
    if (fits_step(gradient.values)) {
      spans[gradient.values.device()].push_back(
          {.values = const_span(gradient.values), .multiplier = gradient.multiplier});
    } else {
      others[gradient.values.device()].push_back(general_sum_of_squares(gradient));
    }
  }
  std::vector<at::Tensor> parts;
  parts.reserve(spans.size() + others.size());
  for (const auto& [device, gradients] : spans) parts.push_back(queue_scan(device, gradients));
  for (const auto& [device, sums] : others) parts.push_back(at::stack(sums).sum());
  at::Tensor sum = parts.empty() ? at::scalar_tensor(0, at::kDouble) : parts[0];
  for (const at::Tensor& part : parts | std::views::drop(1)) {
    sum = part.device() == sum.device() ? sum.add(part) : sum.cpu().add(part.cpu());
  }
  return sum;
}

StepControl::StepControl(const Options& options, size_t members)
    : scaler_(scaler_settings(options)),
      max_grad_norm_(options.max_grad_norm),
      grad_dtype_(options.grad_dtype),
      members_(members) {}

void StepControl::set_parameters(size_t member, Parameters parameters) {
  const std::scoped_lock lock(mutex_);
  for (const auto& parameter : parameters) {
    if (grad_dtype_ == Dtype::fp32) use_fp32_gradients(parameter->weight());
    parameter->watch();
  }
  // The old ones are released after the lock, because freeing a tensor may wait for Python.
  members_.at(member).parameters.swap(parameters);
}

void StepControl::add_backup(std::shared_ptr<BufferBackup> backup) {
  backups_.push_back(std::move(backup));
}

void StepControl::adopt_gradients(const Member& member) const {
  for (const auto& parameter : member.parameters) parameter->adopt_gradient(scale_by_hand_);
}

std::uint64_t StepControl::arrivals() const {
  std::uint64_t count = 0;
  for (const Member& member : members_) {
    for (const auto& parameter : member.parameters) count += parameter->arrivals();
  }
  return count;
}

void StepControl::expect_scale(double scale) {
  for (const Member& member : members_) {
    for (const auto& parameter : member.parameters) parameter->expect_scale(scale);
  }
}

Parameters StepControl::reduced_parameters() {
  const std::scoped_lock lock(mutex_);
  Parameters reduced;
  for (const Member& member : members_) {
    std::ranges::copy_if(member.parameters, std::back_inserter(reduced), &Parameter::reduced);
  }
  return reduced;
}

void StepControl::begin_backward(double scale) {
  {
    const std::scoped_lock lock(mutex_);
    if (running_passes_++ == 0) arrivals_before_backward_ = arrivals();
    scale_by_hand_ = scale;
    expect_scale(scale);
  }
  for (const auto& parameter : reduced_parameters()) parameter->await_reduction();
}

void StepControl::end_backward() {
  for (const auto& parameter : reduced_parameters()) parameter->notice_reduction();
  const std::scoped_lock lock(mutex_);
  if (--running_passes_ > 0) return;
  if (arrivals() != arrivals_before_backward_) scale_by_hand_ = 1;
  expect_scale(0);
}

at::Tensor StepControl::scan(size_t member, const Measure& measure) {
  await_verdict();
  // A backward pass that threw did not say that it was over.
  running_passes_ = 0;
  expect_scale(0);
  Parameters parameters;
  std::unordered_set<Parameter*> seen;  // A parameter may be in several members.
  for (const Member& other : members_) {
    adopt_gradients(other);
    if (&other != &members_.at(member) && is_spent(other.parameters)) continue;
    for (const auto& parameter : other.parameters) {
      if (seen.insert(parameter.get()).second) parameters.push_back(parameter);
    }
  }
  if (scales()) require_scaled(parameters);
  return measure ? measure(parameters) : sum_of_squares(parameters);
}

Verdict StepControl::verdict_of(double sum_of_squares) const {
  if (sum_of_squares < 0) {
    throw TrainingError(std::format(
        "the processes have different loss scales (here {}), so their gradients cannot be "
        "averaged. No step was taken. Pass the same loss_scale, and load the optimizer's "
        "checkpoint, on every rank",
        scaler_.scale()));
  }
  const double norm = std::sqrt(sum_of_squares);
  const double clip = max_grad_norm_ ? std::min(1.0, *max_grad_norm_ / (norm + kNormEpsilon)) : 1;
  return {.finite = std::isfinite(norm), .norm = norm, .clip = clip};
}

Verdict StepControl::inspect(size_t member, const Measure& measure) {
  return verdict_of(scan(member, measure).item<double>());
}

bool StepControl::can_judge_late(size_t member, at::Device device) const {
  // The warning about a run of skipped steps names parameters, which takes their gradients.
  LossScaler after_skip = scaler_;
  after_skip.update(/*overflowed=*/true);
  const auto is_there = [&](const auto& p) {
    return p->weight().device() == device || !p->gradient().values.defined();
  };
  return judges_late(device) && !after_skip.is_stuck() &&
         std::ranges::all_of(parameters(member), is_there) &&
         std::ranges::all_of(backups_, [&](const auto& b) { return b->can_conclude_on(device); });
}

Verdict StepControl::await_verdict() {
  std::shared_ptr<LateVerdict> late;  // Outlives the lock, as in `set_parameters`.
  const std::scoped_lock lock(awaiting_);
  late = std::exchange(verdict_.late, nullptr);
  if (late) {
    verdict_.finite = false;  // In case that the next line throws.
    verdict_ = verdict_of(late->await());
    scaler_.update(!verdict_.finite);
  }
  return verdict_;
}

void StepControl::conclude(size_t member, const Verdict& verdict) {
  await_verdict();
  verdict_ = verdict;
  judged_arrivals_ = arrivals();
  scale_by_hand_ = 1;
  ++steps_;
  if (!verdict.late) scaler_.update(!verdict.finite);
  if (scaler_.is_stuck()) {
    Parameters all;
    for (const Member& other : members_) {
      std::ranges::copy(other.parameters, std::back_inserter(all));
    }
    overflowed_ = name_overflowed(all);
  }
  for (Member& other : members_) other.stepped = is_spent(other.parameters);
  members_.at(member).stepped = true;
  for (const auto& backup : backups_) {
    if (verdict.late) {
      backup->conclude(verdict.late->finite());
    } else {
      verdict.finite ? backup->commit() : backup->roll_back();
    }
  }
}

Verdict StepControl::judge(size_t member, const Measure& measure, bool may_be_late) {
  if (!members_.at(member).stepped) {
    adopt_gradients(members_[member]);
    if (arrivals() == judged_arrivals_) {
      members_[member].stepped = true;
      const bool stays_late =
          may_be_late && verdict_.late && can_judge_late(member, verdict_.late->clip().device());
      return stays_late ? verdict_ : await_verdict();
    }
  }
  const at::Tensor sum = scan(member, measure);
  conclude(member, may_be_late && can_judge_late(member, sum.device())
                       ? Verdict{.late = std::make_shared<LateVerdict>(sum, max_grad_norm_)}
                       : verdict_of(sum.item<double>()));
  return verdict_;
}

void StepControl::finish(size_t member) {
  forget_gradients(member);
  if (const auto warning = scaler_.check_progress(overflowed_)) warn(*warning);
}

void StepControl::forget_gradients(size_t member) {
  for (const auto& parameter : members_.at(member).parameters) parameter->settle();
}

std::vector<at::Tensor> StepControl::master_params(size_t member) {
  const Parameters own = parameters(member);
  if (scales()) require_scaled(own);
  adopt_gradients(members_[member]);
  scale_by_hand_ = 1;
  // Clipping by value would hide an overflow from the step.
  if (has_overflowed(own)) {
    for (const auto& parameter : own) parameter->mark_overflow();
  }
  std::vector<at::Tensor> tensors;
  tensors.reserve(own.size());
  Unscaler unscaler;
  try {
    for (const auto& parameter : own) tensors.push_back(parameter->unscale(unscaler));
  } catch (...) {
    unscaler.run();  // Those that had enough memory count as unscaled already.
    throw;
  }
  unscaler.run();
  return tensors;
}

std::uint32_t StepControl::noise_key(size_t member, size_t index) const {
  return kernels::noise_key(steps_, (std::uint64_t{member} << 48) + index);
}

Stats StepControl::stats() {
  await_verdict();
  return {.loss_scale = scaler_.scale(),
          .skipped = scaler_.state().skipped,
          .skipped_steps = scaler_.state().skipped_steps,
          .grad_norm = verdict_.norm};
}

StepControl::State StepControl::state() {
  await_verdict();
  return {.scaler = scaler_.state(), .steps = steps_};
}

void StepControl::restore(const State& state) {
  await_verdict();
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
  const std::vector<std::weak_ptr<StepControl>> targets(controls.begin(), controls.end());
  scaled.register_hook([targets, scale](const at::Tensor& /*gradient*/) {
    for (const auto& target : targets) {
      const std::shared_ptr<StepControl> control = target.lock();
      if (!control) continue;
      control->begin_backward(scale);
      queue_after_reducers([control] { control->end_backward(); });
    }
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
