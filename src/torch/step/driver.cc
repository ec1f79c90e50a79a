#include "torch/step/driver.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "mezzo/error.h"
#include "torch/cast/region.h"
#include "torch/step/retyping.h"
#include "torch/step/unscaling.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

using Rules = std::vector<std::optional<kernels::UpdateRule>>;

constexpr const char* kOwnStepIsWider =
    "state_dtype needs the fused step, but this optimizer runs its own, so its state takes more "
    "memory: at best its momentum and Adam's moments have bf16 between steps. Use SGD, Adam, "
    "AdamW, Adagrad or RMSprop itself, with dense gradients, without capturable=True and without "
    "parameters that share memory, or leave state_dtype out";
constexpr const char* kRuleIsWider =
    "this optimizer's moments would not bear the rounding of state_dtype, so they take more "
    "memory: bf16 with amsgrad=True, and fp32 with centered=True. Turn that option off, or leave "
    "state_dtype out";

bool lacks_moments(const kernels::UpdateRule& rule, const FusedStep::Moments& moments) {
  const auto is_there = [](const kernels::Moment& wanted, const StoredMoment& moment) {
    return !wanted.is_used || moment.values.defined();
  };
  return !std::ranges::equal(kernels::moments_of(rule), moments, is_there);
}

// After an optimizer's own step, these may be rounded to bf16. Returns a number from 1 on, or
// 0 for other state, which stays in fp32 because nothing says that it can bear rounding.
size_t number_among_rounded_moments(std::string_view name) {
  size_t number = 0;
  for (const kernels::MomentList& list : {kernels::Adam().moments(), kernels::Sgd().moments()}) {
    for (const kernels::Moment& moment : list) {
      ++number;
      if (moment.name != nullptr && name == moment.name) return number;
    }
  }
  return 0;
}

class Driver {
 public:
  Driver(OptimizerView& optimizer, StepControl& control, size_t member, const Measure& measure)
      : optimizer_(&optimizer), control_(&control), member_(member), measure_(&measure) {}

  GradientCheck step_once() {
    const Rules rules = fused_rules();
    warn_of_wider_state(rules);
    const bool may_defer = !rules.empty() && optimizer_->can_defer();
    GradientCheck check;
    optimizer_->without_lock(
        [&] { check = control_->check_gradients(member_, *measure_, may_defer); });
    if (check.finite) rules.empty() ? own_step(check.clip, {}) : fused_step(rules, check);
    return check;
  }

  // The weights may move between evaluations, so an overflow in any of them undoes the step.
  GradientCheck step_with_evaluations() {
    warn_of_wider_state({});
    GradientCheck check = scan();
    if (check.finite) {
      std::vector<std::pair<Master*, at::Tensor>> before;
      for (const auto& parameter : parameters()) {
        if (!parameter->weight().requires_grad()) continue;
        before.emplace_back(&parameter->master(), parameter->master().value().clone());
      }
      optimizer_->save_state();
      const ThreadState caller = ThreadState::capture();
      bool is_first = true;  // That evaluation has been made.
      own_step(check.clip, [&] {
        if (!std::exchange(is_first, false) || has_moved_on()) check = reevaluate(caller);
        return check.finite;
      });
      if (!check.finite) {
        for (const auto& [master, values] : before) master->load(values);
        optimizer_->restore_state();
      }
    }
    control_->update_scale(member_, check);
    return check;
  }

 private:
  struct Due {
    size_t parameter;
    const kernels::UpdateRule* rule;
    OptimizerView::RuleState state;
  };

  [[nodiscard]] const Parameters& parameters() const { return control_->parameters(member_); }

  GradientCheck scan() {
    GradientCheck check;
    optimizer_->without_lock([&] { check = control_->scan(member_, *measure_); });
    return check;
  }

  [[nodiscard]] Parameters trained_in_shared_memory() const {
    Parameters all;
    for (Parameters& group : groups_sharing_memory(parameters())) {
      std::erase_if(group, [](const auto& each) { return !each->gradient().values.defined(); });
      if (group.size() > 1) all.insert(all.end(), group.begin(), group.end());
    }
    return all;
  }

  // Empty if the optimizer's own step has to run.
  Rules fused_rules() {
    // One launch would update them at the same time.
    const bool fuses = can_fuse(parameters()) && trained_in_shared_memory().empty();
    return fuses ? optimizer_->rules() : Rules();
  }

  void warn_of_wider_state(const Rules& rules) {
    const StateDtype wanted = control_->state_dtype().value_or(StateDtype::fp32);
    const auto bears_it = [&](const std::optional<kernels::UpdateRule>& rule) {
      return !rule || kernels::bearable_type(*rule, wanted) == wanted;
    };
    const bool is_met = !rules.empty() && std::ranges::all_of(rules, bears_it);
    if (wanted == StateDtype::fp32 || is_met || !control_->first_to_hear_of_state(member_)) return;
    warn(rules.empty() ? kOwnStepIsWider : kRuleIsWider);
  }

  std::vector<Due> updates_due(const Rules& rules) {
    std::vector<Due> due;
    for (size_t i = 0; i < rules.size(); ++i) {
      const std::optional<kernels::UpdateRule>& rule = rules[i];
      if (!rule || !parameters().at(i)->gradient().values.defined()) continue;
      due.push_back({.parameter = i, .rule = &*rule, .state = optimizer_->read_state(i, *rule)});
    }
    return due;
  }

  void fused_step(const Rules& rules, GradientCheck check) {
    std::vector<Due> due = updates_due(rules);
    const auto is_new = [](const Due& each) {
      return lacks_moments(*each.rule, each.state.moments);
    };
    if (check.deferred && std::ranges::any_of(due, is_new)) {
      // A skipped step must not leave new moments behind.
      optimizer_->without_lock([&] { check = control_->await_check(); });
      if (!check.finite) return;
    }
    FusedStep step(*control_, member_, check);
    for (Due& each : due) {
      const std::int64_t has_stepped = is_new(each) ? 0 : 1;
      step.add(each.parameter, *each.rule, each.state.moments,
               kernels::counts_steps(*each.rule) ? each.state.steps : has_stepped);
    }
    // Only now that there has been memory for all of them.
    for (const Due& each : due) {
      optimizer_->write_moments(each.parameter, *each.rule, each.state.moments);
    }
    optimizer_->without_lock([&] { step.run(); });
    optimizer_->count_step(check.deferred.get());
  }

  void own_step(double clip, const std::function<bool()>& reevaluate) {
    // An optimizer's own products are not the model's.
    const auto leave = c10::make_scope_exit([caller = leave_regions()] { caller.restore(); });
    try {
      expose_masters(clip);
      optimizer_->own_step(reevaluate);
      control_->copy_back_master_params(member_);
    } catch (...) {
      for (const auto& parameter : parameters()) parameter->discard_master_param();
      restore_parameters();
      throw;
    }
    restore_parameters();
    round_moments();
  }

  // Ctrl-C may land in the middle of it, and must not leave the optimizer with stand-ins.
  void restore_parameters(int retries = 8) {
    try {
      optimizer_->restore_parameters();
    } catch (...) {
      if (retries > 0) restore_parameters(retries - 1);
      throw;
    }
  }

  GradientCheck reevaluate(const ThreadState& caller) {
    control_->copy_back_master_params(member_);
    optimizer_->restore_parameters();
    {
      const auto leave = c10::make_scope_exit([inner = caller.resume()] { inner.restore(); });
      optimizer_->evaluate();
    }
    GradientCheck check = scan();
    if (check.finite) expose_masters(check.clip);
    return check;
  }

  // State is narrow by mezzo's choice, or because the optimizer made it from 16-bit weights.
  void widen_state() {
    std::vector<StateTensor> narrow = optimizer_->state_tensors();
    std::erase_if(narrow, [](const auto& each) {
      return !is_16_bit(each.tensor.scalar_type()) && !each.scales.defined();
    });
    Unscalings copies;
    for (auto& [index, name, tensor, scales] : narrow) {
      tensor = scales.defined() ? decoded(name, {.values = tensor, .scales = scales})
                                : multiplied_in_fp32({.values = tensor}, copies);
    }
    copies.run();
    optimizer_->replace_state_tensors(narrow);
  }

  void expose_masters(double clip) {
    for (const auto& parameter : trained_in_shared_memory()) {
      if (!is_16_bit(parameter->weight().scalar_type())) continue;
      throw TrainingError(
          "two 16-bit weights of the optimizer share their memory, so one's update would undo the "
          "other's. No step was taken. Tie them before initialize, or use one Parameter for both");
    }
    widen_state();
    Parameters local;
    for (const size_t index : optimizer_->local_parameters())
      local.push_back(parameters().at(index));
    const std::vector<at::Tensor> tensors = Parameter::expose_master_params(local, clip);
    exposed_.clear();
    for (const at::Tensor& tensor : tensors) {
      if (tensor.grad().defined()) exposed_.emplace_back(tensor, tensor._version());
    }
    optimizer_->swap_parameters(tensors);
  }

  // Whether the optimizer has used the gradients before it calls the closure, as SAM does.
  [[nodiscard]] bool has_moved_on() const {
    return std::ranges::any_of(exposed_, [](const auto& each) {
      return each.first._version() != each.second || !each.first.grad().defined();
    });
  }

  void round_moments() {
    const auto narrows = [&](const std::shared_ptr<Parameter>& parameter) {
      return wanted_moment_type(*control_, *parameter) != StateDtype::fp32;
    };
    if (std::ranges::none_of(parameters(), narrows)) return;
    std::vector<StateTensor> rounded;
    MasterCopies copies;
    for (const auto& [index, name, wide, scales] : optimizer_->state_tensors()) {
      const size_t number = number_among_rounded_moments(name);
      if (number == 0 || !narrows(parameters().at(index)) || wide.scalar_type() != at::kFloat ||
          wide.is_sparse())
        continue;
      rounded.push_back(
          {.parameter = index, .name = name, .tensor = at::empty_like(wide, at::kBFloat16)});
      round_at_random(wide, rounded.back().tensor,
                      control_->noise_key(member_, index + (number << 32)), copies);
    }
    copies.run();
    optimizer_->replace_state_tensors(rounded);
  }

  OptimizerView* optimizer_;
  StepControl* control_;
  size_t member_;
  const Measure* measure_;
  std::vector<std::pair<at::Tensor, std::int64_t>> exposed_;  // With their versions.
};

}  // namespace

GradientCheck take_step(OptimizerView& optimizer, StepControl& control, size_t member,
                        const Measure& measure) {
  Driver driver(optimizer, control, member, measure);
  optimizer.evaluate();
  GradientCheck check =
      optimizer.reevaluates() ? driver.step_with_evaluations() : driver.step_once();
  control.end_step(member);
  return check;
}

}  // namespace mezzo
