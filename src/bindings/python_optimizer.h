#pragma once

// A torch.optim optimizer, as the driver of a step sees it. The fused step reads its groups and its
// state here, because that happens for each parameter. The rest is in mezzo/_optim/view.py.

#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/torch_parts.h"
#include "torch/step/driver.h"

namespace mezzo {

// Reads options from a parameter group.
struct GroupReader {
  // Through float(), because a learning rate may be a tensor.
  static double number(const py::object& value) { return py::float_(value).cast<double>(); }

  void operator()(const char* key, double& field) const { field = number(group[key]); }
  void operator()(const char* key, bool& field) const {
    field = py::bool_(group[key]).cast<bool>();
  }
  void operator()(const char* key, double& first, double& second) const {
    const py::sequence pair = group[key];
    first = number(pair[0]);
    second = number(pair[1]);
  }

  py::handle group;
};

inline kernels::UpdateRule rule_of(const std::string& name, py::handle group) {
  std::optional<kernels::UpdateRule> found;
  kernels::for_each_rule([&]<class Rule>(Rule rule) {
    if (name != Rule::kName) return;
    rule.read_options(GroupReader{group});
    found = rule;
  });
  if (!found) throw py::value_error("kernels/step/rules/all.h has no rule named " + name);
  return *found;
}

// In `optimizer.state`, a moment in 8 bits is a dict of its two tensors.
inline StoredMoment moment_from(const py::object& value) {
  const auto tensor = [](const py::object& each) {
    return THPVariable_Check(each.ptr()) ? each.cast<at::Tensor>() : at::Tensor();
  };
  if (value.is_none()) return {};
  if (!py::isinstance<py::dict>(value)) return {.values = value.cast<at::Tensor>()};
  const py::object get = value.attr("get");
  StoredMoment moment = {.values = tensor(get("codes")), .scales = tensor(get("scales"))};
  if (!moment.values.defined() || !moment.scales.defined()) {
    throw py::value_error(
        R"(an 8-bit moment lacks the tensor "codes" or "scales"; load another checkpoint)");
  }
  if (py::len(value) == 2) return moment;
  throw py::value_error(
      "an 8-bit moment is a dict of codes and scales, but was assigned to by index like a tensor; "
      R"(replace the whole moment by a tensor, or use state_dtype="bf16")");
}

inline py::object to_python(const StoredMoment& moment) {
  if (!moment.scales.defined()) return py::cast(moment.values);
  return py::dict(py::arg("codes") = moment.values, py::arg("scales") = moment.scales);
}

class PythonOptimizer final : public OptimizerView {
 public:
  explicit PythonOptimizer(py::object view) : view_(std::move(view)) {}

  void evaluate() override { view_.attr("evaluate")(); }
  bool reevaluates() override { return view_.attr("reevaluates")().cast<bool>(); }

  void without_lock(const std::function<void()>& work) override {
    const py::gil_scoped_release release;
    work();
  }

  std::vector<std::optional<kernels::UpdateRule>> rules() override {
    std::vector<std::optional<kernels::UpdateRule>> rules;
    const py::object fusion = view_.attr("fusion")();
    if (fusion.is_none()) return rules;
    states_ = fusion.attr("state");
    for (const py::handle group : fusion.attr("param_groups")) {
      const kernels::UpdateRule rule = rule_of(fusion.attr("rule").cast<std::string>(), group);
      for (const py::handle weight : group["params"]) {
        weights_.push_back(weight.cast<py::object>());
        rules.push_back(weight.is_none() ? std::nullopt : std::optional(rule));
      }
    }
    counters_.resize(rules.size());
    return rules;
  }

  RuleState read_state(size_t parameter, const kernels::UpdateRule& rule) override {
    RuleState state;
    const py::object entry = states_.attr("get")(weights_.at(parameter));
    if (entry.is_none()) return state;
    const py::object get = entry.attr("get");
    const auto stored = [&](const char* key) { return moment_from(get(key)); };
    const kernels::MomentList wanted = kernels::moments_of(rule);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted.at(i).is_used) state.moments.at(i) = stored(wanted.at(i).name);
    }
    if (const at::Tensor counter =
            kernels::counts_steps(rule) ? stored("step").values : at::Tensor();
        counter.defined()) {
      // With `fused=True` a checkpoint puts it on the GPU, where each look at it would wait.
      counters_.at(parameter) = counter.cpu();
      state.steps = counters_[parameter].item<std::int64_t>();
      // A loop that zeroes each tensor of the state passes over the dicts. Adagrad's sum may start
      // above zero.
      for (size_t i = 0; state.steps == 0 && i < wanted.size(); ++i) {
        StoredMoment& moment = state.moments.at(i);
        if (moment.scales.defined() && std::string_view(wanted.at(i).name) != "sum") moment = {};
      }
    }
    return state;
  }

  void write_moments(size_t parameter, const kernels::UpdateRule& rule,
                     const FusedStep::Moments& moments) override {
    const kernels::MomentList wanted = kernels::moments_of(rule);
    if (std::ranges::none_of(wanted, &kernels::Moment::is_used)) return;
    const py::object entry = states_[weights_.at(parameter)];
    if (kernels::counts_steps(rule)) {
      at::Tensor& counter = counters_.at(parameter);
      if (!counter.defined()) counter = at::zeros({}, at::kFloat);
      entry["step"] = counter;
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted.at(i).is_used) entry[wanted.at(i).name] = to_python(moments.at(i));
    }
  }

  bool can_defer() override { return true; }

  void count_step(DeferredCheck* deferred) override {
    for (const at::Tensor& counter : counters_) {
      if (!counter.defined()) continue;
      counter.fill_(counter.item<double>() + 1);
      if (deferred != nullptr) deferred->add_counter(counter);
    }
    view_.attr("end_fusion")();
  }

  std::vector<size_t> local_parameters() override {
    return view_.attr("local_parameters")().cast<std::vector<size_t>>();
  }

  void swap_parameters(const std::vector<at::Tensor>& tensors) override {
    view_.attr("swap_parameters")(tensors);
  }

  void restore_parameters() override { view_.attr("restore_parameters")(); }

  std::vector<StateTensor> state_tensors() override {
    std::vector<StateTensor> tensors;
    for (const py::handle each : view_.attr("state_tensors")()) {
      const auto [index, name, value] = each.cast<std::tuple<size_t, std::string, py::object>>();
      const auto [tensor, scales] = moment_from(value);
      tensors.push_back({.parameter = index, .name = name, .tensor = tensor, .scales = scales});
    }
    return tensors;
  }

  void replace_state_tensors(const std::vector<StateTensor>& tensors) override {
    for (const StateTensor& each : tensors) {
      view_.attr("replace_state_tensor")(each.parameter, each.name, each.tensor);
    }
  }

  void own_step(const std::function<bool()>& reevaluate) override {
    view_.attr("own_step")(reevaluate);
  }

  void save_state() override { view_.attr("save_state")(); }
  void restore_state() override { view_.attr("restore_state")(); }

 private:
  py::object view_;
  py::object states_;
  std::vector<py::object> weights_;  // None for one that another process updates.
  std::vector<at::Tensor> counters_;
};

}  // namespace mezzo
