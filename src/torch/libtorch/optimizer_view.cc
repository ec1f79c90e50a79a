#include "torch/libtorch/optimizer_view.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <numeric>
#include <typeindex>

#include "torch/step/driver.h"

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

kernels::UpdateRule rule_of(const optim::AdagradOptions& o) {
  return kernels::Adagrad{.lr = o.lr(),
                          .lr_decay = o.lr_decay(),
                          .weight_decay = o.weight_decay(),
                          .initial_accumulator_value = o.initial_accumulator_value(),
                          .eps = o.eps()};
}

kernels::UpdateRule rule_of(const optim::RMSpropOptions& o) {
  return kernels::RmsProp{.lr = o.lr(),
                          .alpha = o.alpha(),
                          .eps = o.eps(),
                          .weight_decay = o.weight_decay(),
                          .momentum = o.momentum(),
                          .centered = o.centered()};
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

struct Fusion {
  kernels::UpdateRule (*rule)(const optim::OptimizerOptions&);
  std::unique_ptr<optim::OptimizerParamState> (*new_state)();
};

template <class Options, class State>
constexpr Fusion kFusion = {
    .rule =
        [](const optim::OptimizerOptions& o) { return rule_of(dynamic_cast<const Options&>(o)); },
    .new_state =
        [] { return std::unique_ptr<optim::OptimizerParamState>(std::make_unique<State>()); }};

// A subclass may have changed the rule, so only these exact types are fused.
const Fusion* fusion_for(const optim::Optimizer& optimizer) {
  static const std::map<std::type_index, Fusion> table = {
      {typeid(optim::Adagrad), kFusion<optim::AdagradOptions, optim::AdagradParamState>},
      {typeid(optim::Adam), kFusion<optim::AdamOptions, optim::AdamParamState>},
      {typeid(optim::AdamW), kFusion<optim::AdamWOptions, optim::AdamWParamState>},
      {typeid(optim::RMSprop), kFusion<optim::RMSpropOptions, optim::RMSpropParamState>},
      {typeid(optim::SGD), kFusion<optim::SGDOptions, optim::SGDParamState>},
  };
  const auto found = table.find(typeid(optimizer));
  return found == table.end() ? nullptr : &found->second;
}

template <class AdamState>
StateFields adam_fields(AdamState& s) {
  return {.moments = {{"exp_avg", &s.exp_avg()},
                      {"exp_avg_sq", &s.exp_avg_sq()},
                      {"max_exp_avg_sq", &s.max_exp_avg_sq()}},
          .steps = &s.step()};
}

// LibTorch's states have no field for the scales of 8-bit moments, so a subclass brings these.
struct Scales {
  std::map<std::string, at::Tensor, std::less<>> by_name;
};

template <class State>
struct WithScales final : State, Scales {  // NOLINT(misc-multiple-inheritance): a mixin.
  explicit WithScales(const State& plain) : State(plain) {}
};

template <class State, class... Others>
std::unique_ptr<optim::OptimizerParamState> with_scales(optim::OptimizerParamState& state) {
  if constexpr (sizeof...(Others) > 0) {
    if (dynamic_cast<State*>(&state) == nullptr) return with_scales<Others...>(state);
  }
  return std::make_unique<WithScales<State>>(dynamic_cast<State&>(state));
}

class LibTorchOptimizer final : public OptimizerView {
 public:
  LibTorchOptimizer(optim::Optimizer& optimizer, const Parameters& parameters,
                    optim::Optimizer::LossClosure closure)
      : optimizer_(&optimizer), fusion_(fusion_for(optimizer)), closure_(std::move(closure)) {
    for (const auto& parameter : parameters) weights_.push_back(parameter->weight());
  }

  void evaluate() override {
    const at::AutoGradMode record(true);
    if (closure_) loss_ = closure_();
  }

  bool reevaluates() override {
    return closure_ && dynamic_cast<optim::LBFGS*>(optimizer_) != nullptr;
  }

  std::vector<std::optional<kernels::UpdateRule>> rules() override {
    std::vector<std::optional<kernels::UpdateRule>> rules;
    if (fusion_ == nullptr) return rules;
    for (const optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      rules.insert(rules.end(), group.params().size(), fusion_->rule(group.options()));
    }
    return rules;
  }

  RuleState read_state(size_t parameter, const kernels::UpdateRule& rule) override {
    const StateFields fields = fields_at(parameter);
    if (fields.moments.empty()) return {};
    RuleState state = {.steps = fields.steps != nullptr ? *fields.steps : 0};
    const kernels::MomentList wanted = kernels::moments_of(rule);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted.at(i).is_used) continue;
      state.moments.at(i) = read_moment(*state_at(parameter), wanted.at(i).name);
    }
    return state;
  }

  void write_moments(size_t parameter, const kernels::UpdateRule& rule,
                     const FusedStep::Moments& moments) override {
    const kernels::MomentList wanted = kernels::moments_of(rule);
    if (std::ranges::none_of(wanted, &kernels::Moment::is_used)) return;
    auto& state = state_at(parameter);
    if (!state) state = fusion_->new_state();
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted.at(i).is_used) write_moment(state, wanted.at(i).name, moments.at(i));
    }
    if (std::int64_t* steps = fields_of(*state).steps) counts_.push_back(steps);
  }

  // `Optimizer::step` returns the check's result, and so would wait for it at once.
  bool can_defer() override { return false; }

  void count_step(DeferredCheck* /*deferred*/) override {
    for (std::int64_t* count : counts_) ++*count;
  }

  std::vector<size_t> local_parameters() override {
    std::vector<size_t> all(weights_.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  void swap_parameters(const std::vector<at::Tensor>& tensors) override {
    auto next = tensors.begin();
    auto& states = optimizer_->state();
    for (optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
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

  void restore_parameters() override { swap_parameters(weights_); }

  std::vector<StateTensor> state_tensors() override {
    std::vector<StateTensor> tensors;
    for (size_t i = 0; i < weights_.size(); ++i) {
      for (const auto& [name, moment] : fields_at(i).moments) {
        if (!moment->defined()) continue;
        tensors.push_back({.parameter = i,
                           .name = std::string(name),
                           .tensor = *moment,
                           .scales = read_moment(*state_at(i), name).scales});
      }
    }
    return tensors;
  }

  void replace_state_tensors(const std::vector<StateTensor>& tensors) override {
    for (const StateTensor& each : tensors) {
      write_moment(state_at(each.parameter), each.name, {.values = each.tensor});
    }
  }

  void own_step(const std::function<bool()>& reevaluate) override {
    struct Overflow : std::exception {};
    const auto closure = [&] { return reevaluate() ? loss_ : throw Overflow(); };
    try {
      reevaluate ? optimizer_->step(closure) : optimizer_->step();
    } catch (const Overflow&) {
      return;
    }
  }

  // Only LBFGS evaluates again.
  void save_state() override {
    for (const auto& [key, state] : optimizer_->state()) {
      auto copy =
          std::make_unique<optim::LBFGSParamState>(dynamic_cast<optim::LBFGSParamState&>(*state));
      // The only tensor there that the step changes in place.
      if (copy->prev_flat_grad().defined()) copy->prev_flat_grad(copy->prev_flat_grad().clone());
      saved_[key] = std::move(copy);
    }
  }

  void restore_state() override { optimizer_->state() = std::move(saved_); }

 private:
  // Makes an empty entry if there is none.
  std::unique_ptr<optim::OptimizerParamState>& state_at(size_t parameter) {
    return optimizer_->state()[weights_.at(parameter).unsafeGetTensorImpl()];
  }

  StateFields fields_at(size_t parameter) {
    const auto found = optimizer_->state().find(weights_.at(parameter).unsafeGetTensorImpl());
    return found == optimizer_->state().end() ? StateFields() : fields_of(*found->second);
  }

  optim::Optimizer* optimizer_;
  const Fusion* fusion_;
  optim::Optimizer::LossClosure closure_;
  std::vector<at::Tensor> weights_;
  std::vector<std::int64_t*> counts_;
  at::Tensor loss_;
  ska::flat_hash_map<void*, std::unique_ptr<optim::OptimizerParamState>> saved_;
};

}  // namespace

StateFields fields_of(optim::OptimizerParamState& state) {
  if (auto* s = dynamic_cast<optim::AdamParamState*>(&state)) return adam_fields(*s);
  if (auto* s = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_fields(*s);
  if (auto* s = dynamic_cast<optim::SGDParamState*>(&state)) {
    return {.moments = {{"momentum_buffer", &s->momentum_buffer()}}};
  }
  if (auto* s = dynamic_cast<optim::AdagradParamState*>(&state)) {
    return {.moments = {{"sum", &s->sum()}}, .steps = &s->step()};
  }
  if (auto* s = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {.moments = {{"square_avg", &s->square_avg()},
                        {"momentum_buffer", &s->momentum_buffer()},
                        {"grad_avg", &s->grad_avg()}},
            .steps = &s->step()};
  }
  return {};
}

StoredMoment read_moment(optim::OptimizerParamState& state, std::string_view name) {
  StoredMoment moment = {.values = *fields_of(state).moments.at(name)};
  if (const auto* scales = dynamic_cast<Scales*>(&state)) {
    const auto found = scales->by_name.find(name);
    if (found != scales->by_name.end()) moment.scales = found->second;
  }
  return moment;
}

void write_moment(std::unique_ptr<optim::OptimizerParamState>& state, std::string_view name,
                  const StoredMoment& moment) {
  if (moment.scales.defined() && dynamic_cast<Scales*>(state.get()) == nullptr) {
    state = with_scales<optim::AdamParamState, optim::AdamWParamState, optim::SGDParamState,
                        optim::AdagradParamState, optim::RMSpropParamState>(*state);
  }
  if (auto* scales = dynamic_cast<Scales*>(state.get())) {
    scales->by_name[std::string(name)] = moment.scales;
  }
  *fields_of(*state).moments.at(name) = moment.values;
}

void take_step(optim::Optimizer& optimizer, StepControl& control,
               const optim::Optimizer::LossClosure& closure) {
  LibTorchOptimizer view(optimizer, control.parameters(0), closure);
  take_step(view, control, 0);
}

}  // namespace mezzo
