#include <ATen/ops/zeros.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/torch_parts.h"
#include "torch/step/fused_step.h"
#include "torch/step/preparation.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

void bind_options(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def(py::init([](int level, Dtype dtype, const Policy& policy,
                       std::optional<LossScale> loss_scale, std::optional<double> max_grad_norm,
                       std::optional<Dtype> grad_dtype) {
        Options options = {.level = static_cast<Level>(level),
                           .dtype = dtype,
                           .policy = policy,
                           .loss_scale = loss_scale,
                           .max_grad_norm = max_grad_norm,
                           .grad_dtype = grad_dtype};
        validate(options);
        return options;
      }));
  py::class_<ParameterUse>(module, "ParameterUse")
      .def(py::init<std::shared_ptr<Parameter>, std::vector<std::string>, std::string, bool>());
  module.def("require_fp16_range", &require_fp16_range);
  module.def("convert_weights", [](const std::vector<ParameterUse>& uses, const Options& options) {
    convert_weights(uses, options);
  });
}

void bind_parameter(py::module_& module) {
  py::class_<Parameter, std::shared_ptr<Parameter>>(module, "Parameter")
      .def(py::init<at::Tensor, bool>())
      .def_property_readonly("weight", &Parameter::weight)
      .def_property_readonly("moment_type", &moment_type)
      .def_property("name", &Parameter::name, &Parameter::set_name)
      .def_property("reduced", &Parameter::reduced, &Parameter::set_reduced)
      .def("note_arrival", &Parameter::note_arrival)
      .def("settle", &Parameter::settle)
      .def("value", [](Parameter& p) { return p.master().value(); })
      .def("load", [](Parameter& p, const at::Tensor& values) { p.master().load(values); })
      .def("master_storage", [](Parameter& p) { return p.master().storage(); })
      .def("restore_master_storage",
           [](Parameter& p, const at::Tensor& t) { p.master().restore_storage(t); })
      .def("follow_weight", &Parameter::follow_weight)
      .def(py::pickle(
          [](Parameter& p) {
            return py::make_tuple(p.weight(), p.master().exact(), p.master().storage());
          },
          [](const py::tuple& state) {
            auto p =
                std::make_shared<Parameter>(state[0].cast<at::Tensor>(), state[1].cast<bool>());
            if (!state[2].is_none()) p->master().adopt_storage(state[2].cast<at::Tensor>());
            return p;
          }));
  module.def("expose_master_params", &Parameter::expose_master_params);
  module.def("widen_all", &widen_all);
  module.def("round_at_random",
             [](const std::vector<std::tuple<at::Tensor, at::Tensor, std::uint32_t>>& jobs) {
               MasterCopies copies;
               for (const auto& [values, target, key] : jobs) {
                 round_at_random(values, target, key, copies);
               }
               copies.run();
             });
}

// Null for any other object. pybind11's cast would ask the class's metaclass, which is slow for
// what runs on every weight and buffer around each forward pass.
const at::Tensor* tensor_in(py::handle object) {
  auto* const type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return PyObject_TypeCheck(object.ptr(), type) ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

// Of the modules in training mode. It runs around every forward pass, where `Module.modules` would
// take longer than a small layer.
std::vector<BufferBackup::Buffer> buffers_in(const py::handle root) {
  // An object's dictionary finds an interned name without comparing any text.
  const auto interned = [](const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  };
  const py::str training = interned("training");
  const py::str buffers_key = interned("_buffers");
  const py::str modules_key = interned("_modules");
  const auto items = [](const py::object& mapping) { return py::dict(mapping); };
  std::vector<BufferBackup::Buffer> buffers;
  std::vector<py::object> waiting = {py::reinterpret_borrow<py::object>(root)};
  ska::flat_hash_set<const void*> seen;
  while (!waiting.empty()) {
    const py::object module = std::move(waiting.back());
    waiting.pop_back();
    if (module.is_none() || !seen.insert(module.ptr()).second) continue;
    for (const auto [name, child] : items(module.attr(modules_key))) {
      waiting.push_back(py::reinterpret_borrow<py::object>(child));
    }
    for (const auto [name, buffer] : items(module.attr(buffers_key))) {
      const at::Tensor* tensor = tensor_in(buffer);
      if (tensor == nullptr || !py::bool_(module.attr(training))) continue;
      buffers.push_back(
          {.module = module.ptr(), .name = name.cast<std::string>(), .tensor = *tensor});
    }
  }
  return buffers;
}

void bind_buffer_backup(py::module_& module) {
  py::class_<BufferBackup, std::shared_ptr<BufferBackup>>(module, "BufferBackup")
      .def(py::init())
      .def("snapshot",
           [](BufferBackup& backup, py::handle root) { backup.snapshot(buffers_in(root)); })
      .def("follow",
           [](BufferBackup& backup, py::handle owner, std::string name, at::Tensor moved) {
             backup.follow(
                 {.module = owner.ptr(), .name = std::move(name), .tensor = std::move(moved)});
           })
      .def("clear", &BufferBackup::clear);
}

kernels::UpdateRule rule_of(const py::dict& group, bool is_adam) {
  // Through float(), because a learning rate may be a tensor.
  const auto number = [](const py::object& value) { return py::float_(value).cast<double>(); };
  const auto flag = [&](const char* key) { return py::bool_(group[key]).cast<bool>(); };
  if (!is_adam) {
    return kernels::Sgd{.lr = number(group["lr"]),
                        .momentum = number(group["momentum"]),
                        .dampening = number(group["dampening"]),
                        .weight_decay = number(group["weight_decay"]),
                        .nesterov = flag("nesterov"),
                        .maximize = flag("maximize")};
  }
  const py::sequence betas = group["betas"];
  return kernels::Adam{.lr = number(group["lr"]),
                       .beta1 = number(betas[0]),
                       .beta2 = number(betas[1]),
                       .eps = number(group["eps"]),
                       .weight_decay = number(group["weight_decay"]),
                       .decoupled_weight_decay = flag("decoupled_weight_decay"),
                       .amsgrad = flag("amsgrad"),
                       .maximize = flag("maximize")};
}

// In a dict with torch.optim's keys.
const char* moment_key(const kernels::UpdateRule& rule, size_t moment) {
  constexpr std::array kAdamKeys = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return std::holds_alternative<kernels::Adam>(rule) ? kAdamKeys.at(moment) : "momentum_buffer";
}

// Adds one parameter. Returns its step counter.
at::Tensor add_update(FusedStep& step, size_t index, const kernels::UpdateRule& rule,
                      const py::dict& state) {
  const bool is_adam = std::holds_alternative<kernels::Adam>(rule);
  const auto stored = [&](const char* name) {
    return state.contains(name) && !state[name].is_none() ? state[name].cast<at::Tensor>()
                                                          : at::Tensor();
  };
  FusedStep::Moments moments;
  for (size_t i = 0; i < count_moments(rule); ++i) moments.at(i) = stored(moment_key(rule, i));
  at::Tensor counter;
  if (is_adam) {
    counter = stored("step");
    // With `fused=True` a checkpoint puts it on the GPU, where each look at it would wait.
    counter = counter.defined() ? counter.cpu() : at::zeros({}, at::kFloat);
  }
  const std::int64_t had_moment = moments[0].defined() ? 1 : 0;
  step.add(index, rule, moments, is_adam ? counter.item<std::int64_t>() : had_moment);
  if (is_adam) state["step"] = counter;
  for (size_t i = 0; i < count_moments(rule); ++i) state[moment_key(rule, i)] = moments.at(i);
  return counter;
}

struct Due {
  size_t index;
  py::object weight;
  kernels::UpdateRule rule;
};

// None takes the place of a parameter that another process updates.
std::vector<Due> updates_due(const Parameters& parameters, const py::object& optimizer,
                             bool is_adam) {
  std::vector<Due> due;
  size_t next = 0;
  for (const py::handle group : optimizer.attr("param_groups")) {
    const kernels::UpdateRule rule = rule_of(group.cast<py::dict>(), is_adam);
    for (const py::handle weight : group["params"]) {
      const size_t index = next++;
      if (weight.is_none() || !parameters.at(index)->gradient().values.defined()) continue;
      due.push_back({.index = index, .weight = weight.cast<py::object>(), .rule = rule});
    }
  }
  return due;
}

bool lacks_moments(const Due& due, const py::object& states) {
  const size_t count = count_moments(due.rule);
  if (count == 0) return false;
  const py::object state = states.attr("get")(due.weight);
  return state.is_none() || state.attr("get")(moment_key(due.rule, count - 1)).is_none();
}

// Lets a data loader's threads run meanwhile.
GradientCheck await_check(StepControl& control) {
  const py::gil_scoped_release release;
  return control.await_check();
}

// The step of a torch.optim SGD, Adam or AdamW, whose parameters are the member's in order.
void fused_step(StepControl& control, size_t member, GradientCheck check,
                const py::object& optimizer, bool is_adam) {
  const py::object states = optimizer.attr("state");
  const std::vector<Due> all = updates_due(control.parameters(member), optimizer, is_adam);
  // A skipped step must not leave new moments behind.
  if (check.deferred &&
      std::ranges::any_of(all, [&](auto& d) { return lacks_moments(d, states); })) {
    check = await_check(control);
    if (!check.finite) return;
  }
  FusedStep step(control, member, check);
  std::vector<at::Tensor> counters;
  for (const auto& [index, weight, rule] : all) {
    const py::dict state = count_moments(rule) == 0 ? py::dict() : py::dict(states[weight]);
    const at::Tensor counter = add_update(step, index, rule, state);
    if (counter.defined()) counters.push_back(counter);
  }
  const py::gil_scoped_release release;
  step.run();
  for (const at::Tensor& counter : counters) {
    counter.fill_(counter.item<double>() + 1);
    if (check.deferred) check.deferred->add_counter(counter);
  }
}

bool renew_parameters(StepControl& control, size_t member, const py::list& weights) {
  std::vector<const at::TensorImpl*> tensors;
  tensors.reserve(weights.size());
  for (const py::handle weight : weights) {
    const at::Tensor* tensor = tensor_in(weight);
    tensors.push_back(tensor != nullptr ? tensor->unsafeGetTensorImpl() : nullptr);
  }
  return control.renew_parameters(member, tensors);
}

py::dict state_as_dict(StepControl& control) {
  const auto [scaler, steps] = control.state();
  return py::dict(py::arg("version") = kCheckpointVersion, py::arg("scale") = scaler.scale,
                  py::arg("clean_steps") = scaler.clean_steps,
                  py::arg("skips_at_floor") = scaler.skips_at_floor,
                  py::arg("skipped_steps") = scaler.skipped_steps,
                  py::arg("skipped") = scaler.skipped, py::arg("scales") = scaler.scales,
                  py::arg("steps") = steps);
}

StepControl::State state_from_dict(const py::dict& stored) {
  require_checkpoint_version(stored["version"].cast<std::int64_t>());
  const StepControl::State state = {
      .scaler = {.scale = stored["scale"].cast<double>(),
                 .clean_steps = stored["clean_steps"].cast<std::int64_t>(),
                 .skips_at_floor = stored["skips_at_floor"].cast<std::int64_t>(),
                 .skipped_steps = stored["skipped_steps"].cast<std::int64_t>(),
                 .skipped = stored["skipped"].cast<bool>(),
                 .scales = stored["scales"].cast<bool>()},
      .steps = stored["steps"].cast<std::int64_t>()};
  validate(state.scaler);
  return state;
}

void bind_step_control(py::module_& module) {
  py::class_<GradientCheck>(module, "GradientCheck")
      .def_readonly("finite", &GradientCheck::finite)
      .def_readonly("clip", &GradientCheck::clip)
      .def_property_readonly("is_deferred",
                             [](const GradientCheck& v) { return v.deferred != nullptr; });
  py::class_<StepControl::State>(module, "ControlState").def(py::init(&state_from_dict));
  py::class_<StepControl, std::shared_ptr<StepControl>>(module, "StepControl")
      .def(py::init<const Options&, size_t>())
      .def("set_parameters", &StepControl::set_parameters)
      .def("renew_parameters", &renew_parameters)
      .def("add_backup", &StepControl::add_backup)
      .def("check_gradients", &StepControl::check_gradients, py::arg("member"),
           py::arg("measure") = py::none(), py::arg("may_defer") = false, ReleaseGil())
      .def("await_check", &await_check)
      .def("scan", &StepControl::scan, py::arg("member"), py::arg("measure") = py::none(),
           ReleaseGil())
      .def("update_scale", &StepControl::update_scale)
      .def("end_step", &StepControl::end_step)
      .def("forget_gradients", &StepControl::forget_gradients)
      .def("master_params", &StepControl::master_params, ReleaseGil())
      .def("copy_back_master_params", &StepControl::copy_back_master_params)
      .def("noise_key", &StepControl::noise_key)
      .def("can_fuse",
           [](const StepControl& c, size_t member) { return can_fuse(c.parameters(member)); })
      .def_property_readonly("scales", &StepControl::scales)
      .def("fused_step", &fused_step)
      .def("state", &state_as_dict)
      .def("restore", &StepControl::restore)
      .def("stats", [](StepControl& control) {
        await_check(control);
        const Stats stats = control.stats();
        return py::make_tuple(stats.loss_scale, stats.skipped, stats.skipped_steps,
                              stats.grad_norm);
      });
  module.def("force_deferred_checks", &force_deferred_checks);
  module.def("sum_of_squares", &sum_of_squares, ReleaseGil());
  module.def("scale_loss",
             [](const at::Tensor& loss, const std::vector<std::shared_ptr<StepControl>>& controls) {
               for (const auto& control : controls) {
                 if (control->scales()) await_check(*control);
               }
               return scale_loss(loss, controls);
             });
}

}  // namespace

void bind_training(py::module_& module) {
  bind_parameter(module);
  bind_buffer_backup(module);
  bind_options(module);
  bind_step_control(module);
}

}  // namespace mezzo
