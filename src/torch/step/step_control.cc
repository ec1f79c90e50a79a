#include "torch/step/step_control.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <format>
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
      "scale_loss yields (in C++, Optimizer::scale), naming every optimizer that the loss reaches. "
      "That takes the place of a GradScaler");
}

// See Note [Gradients put back]. True if there is nothing to judge yet.
bool were_put_back(const Parameters& parameters, const at::Tensor& cleared) {
  const WithoutMasters without_masters;
  double assigned = 0;
  double scale = 1;
  for (const auto& parameter : parameters) {
    if (parameter->scale_put_back() == 1) continue;
    scale = parameter->scale_put_back();
    assigned += widen(parameter->weight().grad().detach()).square().sum().item<double>();
  }
  return scale == 1 || (assigned > cleared.item<double>() * scale) == (scale > 1);
}

}  // namespace

StepControl::StepControl(const Options& options, size_t members)
    : scaler_(scaler_settings(options)),
      max_grad_norm_(options.max_grad_norm.value_or(INFINITY)),
      grad_dtype_(options.grad_dtype),
      state_dtype_(options.state_dtype),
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

std::vector<size_t> StepControl::hooked_parameters(size_t member) const {
  std::vector<size_t> hooked;
  for (size_t i = 0; i < parameters(member).size(); ++i) {
    if (parameters(member)[i]->has_other_hooks()) hooked.push_back(i);
  }
  return hooked;
}

void StepControl::add_bystanders(const Parameters& parameters) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(bystanders_, [](const auto& each) { return each.expired(); });
  bystanders_.insert(parameters.begin(), parameters.end());
}

Parameters StepControl::living_bystanders() const {
  Parameters living;
  for (const auto& each : bystanders_) {
    std::shared_ptr<Parameter> parameter = each.lock();
    if (parameter && parameter->weight().requires_grad()) living.push_back(std::move(parameter));
  }
  return living;
}

void StepControl::add_backup(std::shared_ptr<BufferBackup> backup) {
  backups_.push_back(std::move(backup));
}

void StepControl::adopt_gradients(const Member& member) const {
  if (member.cleared.defined() && !were_put_back(member.parameters, member.cleared)) {
    for (const auto& parameter : member.parameters) parameter->forget_clearing();
  }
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
  const auto tell = [&](const Parameters& parameters) {
    for (const auto& parameter : parameters) {
      if (scale != 0) parameter->watch();  // A hook of the user's may have come since.
      parameter->expect_scale(scale);
    }
  };
  for (const Member& member : members_) tell(member.parameters);
  tell(living_bystanders());
}

double StepControl::scale_in(const c10::Storage& memory) const {
  const auto scale_among = [&](const Parameters& parameters) {
    const auto found = std::ranges::find_if(parameters, [&](const auto& parameter) {
      return parameter->pending_scale() != 1 && parameter->weight().grad().has_storage() &&
             parameter->weight().grad().storage().is_alias_of(memory);
    });
    return found == parameters.end() ? 1 : (*found)->pending_scale();
  };
  for (const Member& member : members_) {
    if (member.cleared.defined()) adopt_gradients(member);
    if (const double scale = scale_among(member.parameters); scale != 1) return scale;
  }
  return scale_among(living_bystanders());
}

bool StepControl::has_weight_in(const c10::Storage& memory) const {
  return std::ranges::any_of(members_, [&](const Member& member) {
    return std::ranges::any_of(member.parameters, [&](const auto& parameter) {
      return parameter->weight().has_storage() && parameter->weight().storage().is_alias_of(memory);
    });
  });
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
    in_pass_ = InPass::no_step;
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
  if (torch::autograd::get_current_graph_task_id() < 0) {
    // A backward pass that threw did not say that it was over.
    running_passes_ = 0;
    expect_scale(0);
  }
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
  return running_passes_ == 0 && defers_checks(device) && !after_skip.is_stuck() &&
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

void StepControl::move_scale(bool overflowed) {
  const InPass now = overflowed ? InPass::overflow : InPass::clean_steps;
  if (running_passes_ > 0 && now <= in_pass_) return;
  in_pass_ = now;
  scaler_.update(overflowed);
}

void StepControl::update_scale(size_t member, const GradientCheck& check) {
  await_check();
  read_.reset();
  check_ = check;
  checked_arrivals_ = arrivals();
  scale_by_hand_ = 1;
  ++steps_;
  if (!check.deferred) move_scale(!check.finite);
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
  for (const auto& parameter : parameters(member)) parameter->forget_clearing();
  members_[member].cleared.reset();
  sweep_masters();
  pass_scale_to_graphs();
  if (const auto warning = scaler_.check_progress(overflowed_)) warn(*warning);
}

void StepControl::note_clearing(size_t member) {
  Parameters seen;
  for (const auto& parameter : parameters(member)) {
    if (parameter->note_clearing()) seen.push_back(parameter);
  }
  if (!seen.empty()) members_[member].cleared = sum_of_squares(seen);
}

void StepControl::forget_clearing() {
  for (const Member& member : members_) {
    for (const auto& parameter : member.parameters) parameter->forget_clearing();
  }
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
  try {
    for (const auto& parameter : parameters(member)) {
      parameter->copy_back_master_param(noise_key(member, index++), copies);
    }
  } catch (...) {
    copies.run();  // Their state has taken the step.
    throw;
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

void require_checkpoint_version(std::int64_t version) {
  if (version >= 1 && version <= kCheckpointVersion) return;
  throw InputError(std::format(
      "the optimizer's checkpoint has format version {}, and this mezzo reads up to {}; {}",
      version, kCheckpointVersion,
      version < 1 ? "it is damaged, so load another" : "upgrade mezzo"));
}

}  // namespace mezzo
