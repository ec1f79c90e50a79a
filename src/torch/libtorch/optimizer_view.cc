#include "torch/libtorch/optimizer_view.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "torch/step/fused_step.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

namespace optim = torch::optim;

kernels::UpdateRule rule_of(const optim::SGDOptions& o) {
  return kernels::Sgd{.lr = o.lr(),
                      .momentum = o.momentum(),
                      .dampening = o.dampening(),
                      .weight_decay = o.weight_decay(),
                      .nesterov = o.nesterov()};
}

template <class AdamOptions>
kernels::UpdateRule rule_of(const AdamOptions& o) {
  return kernels::Adam{.lr = o.lr(),
                       .beta1 = std::get<0>(o.betas()),
                       .beta2 = std::get<1>(o.betas()),
                       .eps = o.eps(),
                       .weight_decay = o.weight_decay(),
                       .decoupled_weight_decay = std::is_same_v<AdamOptions, optim::AdamWOptions>,
                       .amsgrad = o.amsgrad()};
}

template <class State>
void add_update(FusedStep& step, size_t index, const kernels::UpdateRule& rule,
                std::unique_ptr<optim::OptimizerParamState>& entry) {
  if (!entry) entry = std::make_unique<State>();
  auto& state = dynamic_cast<State&>(*entry);
  const std::vector<at::Tensor*> homes = moments_in(state);
  FusedStep::Moments moments;
  for (size_t i = 0; i < homes.size(); ++i) moments.at(i) = *homes[i];
  if constexpr (std::is_same_v<State, optim::SGDParamState>) {
    step.add(index, rule, moments, moments[0].defined() ? 1 : 0);
  } else {
    step.add(index, rule, moments, state.step()++);
  }
  for (size_t i = 0; i < homes.size(); ++i) *homes[i] = moments.at(i);
}

template <class Options, class State>
void fused_update(optim::Optimizer& optimizer, StepControl& control, const GradientCheck& check) {
  FusedStep step(control, 0, check);
  size_t next = 0;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const kernels::UpdateRule rule = rule_of(dynamic_cast<const Options&>(group.options()));
    for (const at::Tensor& weight : group.params()) {
      const size_t index = next++;
      if (!control.parameters(0)[index]->gradient().values.defined()) continue;
      std::unique_ptr<optim::OptimizerParamState> stateless;
      add_update<State>(
          step, index, rule,
          count_moments(rule) == 0 ? stateless : optimizer.state()[weight.unsafeGetTensorImpl()]);
    }
  }
  step.run();
}

// A subclass may have changed the rule, so only these exact types are fused.
auto fused_update_for(const optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) return &fused_update<optim::SGDOptions, optim::SGDParamState>;
  if (type == typeid(optim::Adam)) return &fused_update<optim::AdamOptions, optim::AdamParamState>;
  return type == typeid(optim::AdamW) ? &fused_update<optim::AdamWOptions, optim::AdamWParamState>
                                      : nullptr;
}

// Puts `tensors` in the places of the optimizer's parameters, and hands them their state.
void seat(optim::Optimizer& optimizer, const std::vector<at::Tensor>& tensors) {
  auto next = tensors.begin();
  auto& states = optimizer.state();
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (at::Tensor& place : group.params()) {
      const at::Tensor old = std::exchange(place, *next++);
      const auto found = states.find(old.unsafeGetTensorImpl());
      if (found == states.end() || old.is_same(place)) continue;
      auto state = std::move(found->second);
      states.erase(found);
      states[place.unsafeGetTensorImpl()] = std::move(state);
    }
  }
}

// While it lives, the optimizer holds fp32 master parameters with true gradients.
class StandIns {
 public:
  StandIns(optim::Optimizer& optimizer, StepControl& control)
      : optimizer_(&optimizer), control_(&control) {}
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns() { seat_weights(); }

  void lend(const GradientCheck& check) {
    const std::vector<at::Tensor> tensors =
        Parameter::expose_master_params(control_->parameters(0), check.clip);
    for (const auto& [key, state] : optimizer_->state()) {
      for (at::Tensor* moment : moments_in(*state)) *moment = widen(*moment);
    }
    seat(*optimizer_, tensors);
  }

  void take_back() {
    control_->copy_back_master_params(0);
    seat_weights();
  }

 private:
  void seat_weights() {
    std::vector<at::Tensor> weights;
    for (const auto& parameter : control_->parameters(0)) weights.push_back(parameter->weight());
    seat(*optimizer_, weights);
  }

  optim::Optimizer* optimizer_;
  StepControl* control_;
};

struct Overflow : std::exception {};

// LBFGS moves the weights between evaluations, so an overflow in any of them undoes the step.
void step_with_evaluations(optim::Optimizer& optimizer, StepControl& control,
                           const optim::Optimizer::LossClosure& closure) {
  std::vector<at::Tensor> values;
  for (const auto& parameter : control.parameters(0)) {
    values.push_back(parameter->master().value().clone());
  }
  std::remove_reference_t<decltype(optimizer.state())> states;
  for (const auto& [key, state] : optimizer.state()) {
    auto copy =
        std::make_unique<optim::LBFGSParamState>(dynamic_cast<optim::LBFGSParamState&>(*state));
    // The only tensor there that the step changes in place.
    if (copy->prev_flat_grad().defined()) copy->prev_flat_grad(copy->prev_flat_grad().clone());
    states[key] = std::move(copy);
  }
  GradientCheck check;
  try {
    StandIns stand_ins(optimizer, control);
    stand_ins.lend(check);
    optimizer.step([&] {
      stand_ins.take_back();
      const at::Tensor loss = closure();
      check = control.scan(0);
      if (!check.finite) throw Overflow();
      stand_ins.lend(check);
      return loss;
    });
    stand_ins.take_back();
  } catch (const Overflow&) {
    for (size_t i = 0; i < values.size(); ++i) control.parameters(0)[i]->master().load(values[i]);
    optimizer.state() = std::move(states);
  }
  control.update_scale(0, check);
}

void step_once(optim::Optimizer& optimizer, StepControl& control) {
  const GradientCheck check = control.check_gradients(0);
  if (!check.finite) return;
  if (const auto update = fused_update_for(optimizer);
      update != nullptr && can_fuse(control.parameters(0))) {
    update(optimizer, control, check);
    return;
  }
  StandIns stand_ins(optimizer, control);
  stand_ins.lend(check);
  {
    const NoAutocast no_autocast;
    optimizer.step();
  }
  stand_ins.take_back();
}

}  // namespace

std::vector<at::Tensor*> moments_in(optim::OptimizerParamState& state) {
  if (auto* s = dynamic_cast<optim::SGDParamState*>(&state)) return {&s->momentum_buffer()};
  if (auto* s = dynamic_cast<optim::AdamParamState*>(&state)) {
    return {&s->exp_avg(), &s->exp_avg_sq(), &s->max_exp_avg_sq()};
  }
  if (auto* s = dynamic_cast<optim::AdamWParamState*>(&state)) {
    return {&s->exp_avg(), &s->exp_avg_sq(), &s->max_exp_avg_sq()};
  }
  if (auto* s = dynamic_cast<optim::AdagradParamState*>(&state)) return {&s->sum()};
  if (auto* s = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {&s->square_avg(), &s->momentum_buffer(), &s->grad_avg()};
  }
  return {};
}

void take_step(optim::Optimizer& optimizer, StepControl& control,
               const optim::Optimizer::LossClosure& closure) {
  if (closure && dynamic_cast<optim::LBFGS*>(&optimizer) != nullptr) {
    step_with_evaluations(optimizer, control, closure);
  } else {
    if (closure) {
      const at::AutoGradMode record(true);
      closure();
    }
    step_once(optimizer, control);
  }
  control.end_step(0);
}

}  // namespace mezzo
