#include "torch/step/step_control.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <unordered_set>

#include "core/formats.h"
#include "mezzo/error.h"
#include "torch/devices.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

LossScale scaler_settings(const Options& options) {
  const bool needs_scale = has_narrow_range(options.dtype) && options.level != Level::O0;
  return options.loss_scale.value_or(needs_scale ? LossScale{} : LossScale::fixed(1));
}

// Whether they have gradients, but only ones that a step has used already.
bool is_spent(const Parameters& parameters) {
  const auto has_gradient = [](const auto& p) { return p->gradient().values.defined(); };
  return std::ranges::none_of(parameters, &Parameter::pending) &&
         std::ranges::any_of(parameters, has_gradient);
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

StepControl::StepControl(const Options& options, size_t members)
    : scaler_(scaler_settings(options)),
      max_grad_norm_(options.max_grad_norm.value_or(INFINITY)),
      grad_dtype_(options.grad_dtype),
      members_(members) {}

void StepControl::watch(const Parameters& parameters) const {
  for (const auto& parameter : parameters) {
    if (grad_dtype_ == Dtype::fp32) use_fp32_gradients(parameter->weight());
    parameter->watch();
  }
}

bool StepControl::renew_parameters(size_t member, std::span<const at::TensorImpl* const> weights) {
  const std::scoped_lock lock(mutex_);
  const auto weight_of = [](const auto& known) { return known->weight().unsafeGetTensorImpl(); };
  if (!std::ranges::equal(weights, parameters(member), {}, {}, weight_of)) return false;
  watch(parameters(member));
  return true;
}

void StepControl::set_parameters(size_t member, Parameters parameters) {
  const std::scoped_lock lock(mutex_);
  watch(parameters);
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
    for (const auto& parameter : member.parameters) {
      if (scale != 0) parameter->watch();  // A hook of the user's may have come since.
      parameter->expect_scale(scale);
    }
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

at::Tensor StepControl::measure_gradients(size_t member, const Measure& measure) {
  refuse_capture(parameters(member));
  await_check();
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

GradientCheck StepControl::check_of(double sum_of_squares) const {
  if (sum_of_squares < 0) {
    throw TrainingError(std::format(
        "the processes have different loss scales (here {}), so their gradients cannot be "
        "averaged. No step was taken. Pass the same loss_scale, and load the optimizer's "
        "checkpoint, on every rank",
        scaler_.scale()));
  }
  const double clip = kernels::clip_factor(sum_of_squares, max_grad_norm_);
  return {.finite = clip >= 0, .norm = std::sqrt(sum_of_squares), .clip = clip};
}

GradientCheck StepControl::scan(size_t member, const Measure& measure) {
  return check_of(measure_gradients(member, measure).item<double>());
}

bool StepControl::can_defer(size_t member, at::Device device) const {
  // The warning about a run of skipped steps names parameters, which takes their gradients.
  LossScaler after_skip = scaler_;
  after_skip.update(/*overflowed=*/true);
  const auto is_there = [&](const auto& p) {
    return p->weight().device() == device || !p->gradient().values.defined();
  };
  return defers_checks(device) && !after_skip.is_stuck() &&
         std::ranges::all_of(parameters(member), is_there);
}

GradientCheck StepControl::await_check() {
  std::shared_ptr<DeferredCheck> earlier;  // Outlives the lock, as in `set_parameters`.
  const std::scoped_lock lock(awaiting_);
  if (check_.deferred) {
    earlier = std::exchange(read_, std::exchange(check_.deferred, nullptr));
    check_.finite = false;  // In case that the next line throws.
    check_ = check_of(read_->await());
    scaler_.update(!check_.finite);
  }
  return check_;
}

void StepControl::update_scale(size_t member, const GradientCheck& check) {
  await_check();
  read_.reset();
  check_ = check;
  checked_arrivals_ = arrivals();
  scale_by_hand_ = 1;
  ++steps_;
  if (!check.deferred) scaler_.update(!check.finite);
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
    backup->end_step(!check.finite, check.deferred ? check.deferred->clip() : at::Tensor());
  }
}

GradientCheck StepControl::check_gradients(size_t member, const Measure& measure, bool may_defer) {
  if (!members_.at(member).stepped) {
    adopt_gradients(members_[member]);
    if (arrivals() == checked_arrivals_) {
      members_[member].stepped = true;
      const bool stays_deferred =
          may_defer && check_.deferred && can_defer(member, check_.deferred->clip().device());
      return stays_deferred ? check_ : await_check();
    }
  }
  const at::Tensor sum = measure_gradients(member, measure);
  update_scale(member,
               may_defer && can_defer(member, sum.device())
                   ? GradientCheck{.deferred = std::make_shared<DeferredCheck>(sum, max_grad_norm_)}
                   : check_of(sum.item<double>()));
  return check_;
}

void StepControl::prepare_for_graphs() {
  const std::scoped_lock lock(awaiting_);
  if (!replay_scale_.defined())
    replay_scale_ = at::empty({}, at::dtype(at::kFloat).pinned_memory(true));
}

at::Tensor StepControl::scale_in_graph(const at::Tensor& loss) {
  if (!replay_scale_.defined()) refuse_capture_without_warm_up();
  scales_in_graph_ = true;
  *replay_scale_.mutable_data_ptr<float>() = static_cast<float>(stats().loss_scale);
  return loss.mul(replay_scale_.to(loss.device(), /*non_blocking=*/true));
}

// Nothing tells when the next replay starts, so this has to wait for the check. Gradients that
// still wait for their step keep the scale as it is.
void StepControl::pass_scale_to_graphs() {
  if (!scales_in_graph_ || !std::ranges::all_of(members_, &Member::stepped)) return;
  const double scale = stats().loss_scale;
  *replay_scale_.mutable_data_ptr<float>() = static_cast<float>(scale);
  for (const Member& member : members_) {
    for (const auto& parameter : member.parameters) parameter->set_replay_scale(scale);
  }
}

void StepControl::end_step(size_t member) {
  forget_gradients(member);
  pass_scale_to_graphs();
  if (const auto warning = scaler_.check_progress(overflowed_)) warn(*warning);
}

void StepControl::forget_gradients(size_t member) {
  for (const auto& parameter : members_.at(member).parameters) parameter->settle();
}

std::vector<at::Tensor> StepControl::master_params(size_t member) {
  const Parameters own = parameters(member);
  refuse_capture(own);
  if (scales()) require_scaled(own);
  adopt_gradients(members_[member]);
  scale_by_hand_ = 1;
  // Clipping by value would hide an overflow from the step.
  if (has_overflowed(own)) {
    for (const auto& parameter : own) parameter->mark_overflow();
  }
  return Parameter::unscale(own);
}

void StepControl::copy_back_master_params(size_t member) const {
  MasterCopies copies;
  size_t index = 0;
  for (const auto& parameter : parameters(member)) {
    parameter->copy_back_master_param(noise_key(member, index++), copies);
  }
  copies.run();
}

std::uint32_t StepControl::noise_key(size_t member, size_t index) const {
  return kernels::noise_key(steps_, (std::uint64_t{member} << 48) + index);
}

Stats StepControl::stats() {
  await_check();
  return {.loss_scale = scaler_.scale(),
          .skipped = scaler_.state().skipped,
          .skipped_steps = scaler_.state().skipped_steps,
          .grad_norm = check_.norm};
}

StepControl::State StepControl::state() {
  await_check();
  return {.scaler = scaler_.state(), .steps = steps_};
}

void StepControl::restore(const State& state) {
  await_check();
  scaler_.restore(state.scaler);
  steps_ = state.steps;
  for (Member& member : members_) member.stepped = true;
  for (const auto& backup : backups_) backup->clear();
}

at::Tensor scale_loss(const at::Tensor& loss,
                      std::span<const std::shared_ptr<StepControl>> controls) {
  std::vector<StepControl*> scaling;
  double scale = std::numeric_limits<double>::infinity();
  for (const auto& control : controls) {
    if (!control->scales()) continue;
    scaling.push_back(control.get());
    scale = std::min(scale, control->stats().loss_scale);
  }
  if (scaling.empty()) return loss;
  const NoAutocast no_autocast;
  const bool on_gpu = loss.is_cuda() && is_plain(loss);
  const bool captured = on_gpu && is_capturing(loss.device());
  if (captured && controls.size() > 1) {
    throw TrainingError(
        "a CUDA graph cannot follow the loss scales of optimizers that were initialized apart; "
        "pass them to one call of initialize, or use bf16");
  }
  if (on_gpu && !captured) scaling[0]->prepare_for_graphs();
  at::Tensor scaled = captured ? scaling[0]->scale_in_graph(widen(loss)) : widen(loss).mul(scale);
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
