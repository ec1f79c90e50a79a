#include <c10/util/flat_hash_map.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/interned.h"
#include "bindings/python_optimizer.h"
#include "bindings/torch_parts.h"
#include "torch/step/preparation.h"
#include "torch/step/restoration.h"
#include "torch/step/scaled_gradients.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

void bind_options(py::module_& module) {
  py::enum_<StateDtype>(module, "StateDtype")
      .value("fp32", StateDtype::fp32)
      .value("bf16", StateDtype::bf16)
      .value("int8", StateDtype::int8);
  py::class_<Options>(module, "Options")
      .def(py::init([](int level, Dtype dtype, const Policy& policy,
                       std::optional<LossScale> loss_scale, std::optional<double> max_grad_norm,
                       std::optional<Dtype> grad_dtype, std::optional<StateDtype> state_dtype) {
        Options options = {.level = static_cast<Level>(level),
                           .dtype = dtype,
                           .policy = policy,
                           .loss_scale = loss_scale,
                           .max_grad_norm = max_grad_norm,
                           .grad_dtype = grad_dtype,
                           .state_dtype = state_dtype};
        validate(options);
        return options;
      }));
  py::class_<ParameterUse>(module, "ParameterUse")
      .def(py::init<std::shared_ptr<Parameter>, std::vector<std::string>, std::string, bool>());
  module.def("require_fp16_range", &require_fp16_range);
  py::class_<Retyping>(module, "Retyping")
      .def(py::init())
      .def("convert", [](Retyping& retyping, const std::vector<ParameterUse>& uses,
                         const Options& options) { convert_weights(uses, options, retyping); })
      .def("widen",
           [](Retyping& retyping, const Parameters& parameters, const Parameters& released) {
             widen_weights(parameters, released, retyping);
           })
      .def("commit", &Retyping::commit)
      .def_property_readonly("committed", &Retyping::committed)
      .def("undo", &Retyping::undo);
}

void bind_moments(py::module_& module) {
  module.def("bears_8_bits", [](std::string_view name) -> std::optional<bool> {
    const kernels::Moment* moment = find_moment(name);
    return moment == nullptr ? std::nullopt : std::optional(moment->narrowest == StateDtype::int8);
  });
  module.def("require_intact_codes", [](std::string_view name, const py::object& moment) {
    require_intact_codes(name, moment_from(moment));
  });
  module.def("decode_moment", [](std::string_view name, const py::object& moment) {
    return decoded(name, moment_from(moment));
  });
  module.def("encode_moment",
             [](std::string_view name, const py::object& moment, const at::Tensor& weight) {
               const kernels::Moment* known = find_moment(name);
               if (known == nullptr) throw py::key_error(std::string(name));
               return to_python(stored_like(*known, moment_from(moment), weight, StateDtype::int8));
             });
}

void bind_parameter(py::module_& module) {
  py::class_<Parameter, std::shared_ptr<Parameter>>(module, "Parameter", py::dynamic_attr())
      .def(py::init<at::Tensor, bool>())
      .def_property_readonly("weight", &Parameter::weight)
      .def_property("name", &Parameter::name, &Parameter::set_name)
      .def_property("reduced", &Parameter::reduced, &Parameter::set_reduced)
      .def_property_readonly("watched", &Parameter::watched)
      .def_property_readonly("pending_scale", &Parameter::pending_scale)
      .def_property_readonly("gradient_was_seen", &Parameter::gradient_was_seen)
      .def("borrow_weight", [](Parameter& p) { p.master().borrow_weight(); })
      .def("unwatch", &Parameter::unwatch)
      .def("note_arrival", &Parameter::note_arrival)
      .def("settle", &Parameter::settle)
      .def("value", [](Parameter& p) { return p.master().value(); })
      .def("load", [](Parameter& p, const at::Tensor& values) { p.master().load(values); })
      .def("master_storage", [](Parameter& p) { return p.master().storage(); })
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
  module.def("has_master", &has_master);
  module.def("with_master", &with_master);
  module.def("mark_scaled",
             [](const at::Tensor& root, double scale, const std::shared_ptr<StepControl>& control) {
               mark_scaled(root, {.control = control ? control : scale_of_running_pass().control,
                                  .scale = scale});
             });
  module.def("scale_of_running_pass", [] { return scale_of_running_pass().scale; });
  module.def("run_users_backward", [](std::vector<at::Tensor> gradients, const py::function& run) {
    run_users_backward(std::move(gradients), [&] { return run().cast<std::vector<at::Tensor>>(); });
  });
  module.def("follow_retained_gradient", &follow_retained_gradient);
  module.def("scaled_again", &scaled_again);
  module.def("scales_in", [](const std::vector<at::Tensor>& all) { return scales_in(all); });
  module.def("sweep_masters", &sweep_masters);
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
  static const py::handle training = interned("training");
  static const py::handle buffers_key = interned("_buffers");
  static const py::handle modules_key = interned("_modules");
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
      .def("snapshot_part",
           [](BufferBackup& backup, py::handle root, bool statistics) {
             std::vector<BufferBackup::Buffer> buffers = buffers_in(root);
             std::erase_if(buffers,
                           [&](auto& each) { return is_statistic(each.name) != statistics; });
             backup.snapshot(buffers);
           })
      .def("mend_statistics", [](BufferBackup& backup) { backup.end_step(/*skipped=*/false, {}); })
      .def("end_step",
           [](BufferBackup& backup, bool skipped, const std::optional<at::Tensor>& clip) {
             backup.end_step(skipped, clip.value_or(at::Tensor()));
           })
      .def("clear", &BufferBackup::clear);
}

// Lets a data loader's threads run meanwhile.
GradientCheck await_check(StepControl& control) {
  const py::gil_scoped_release release;
  return control.await_check();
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
  py::dict stored(py::arg("version") = kCheckpointVersion);
  control.state().for_each_field([&](const char* key, auto field) { stored[key] = field; });
  return stored;
}

StepControl::State state_from_dict(const py::dict& stored) {
  require_checkpoint_version(stored["version"].cast<std::int64_t>());
  StepControl::State state;
  state.for_each_field([&]<class T>(const char* key, T& field) { field = stored[key].cast<T>(); });
  validate(state.scaler);
  return state;
}

void bind_step_control(py::module_& module) {
  py::class_<GradientCheck>(module, "GradientCheck")
      .def(py::init([](bool finite) { return GradientCheck{.finite = finite}; }), py::arg("finite"))
      .def_readonly("finite", &GradientCheck::finite)
      .def_property_readonly("deferred_clip",
                             [](const GradientCheck& v) {
                               return v.deferred ? std::optional(v.deferred->clip()) : std::nullopt;
                             })
      .def_property_readonly("is_deferred",
                             [](const GradientCheck& v) { return v.deferred != nullptr; });
  py::class_<Stats>(module, "Stats")
      .def_readonly("loss_scale", &Stats::loss_scale)
      .def_readonly("skipped", &Stats::skipped)
      .def_readonly("skipped_steps", &Stats::skipped_steps)
      .def_readonly("grad_norm", &Stats::grad_norm);
  py::class_<StepControl::State>(module, "ControlState").def(py::init(&state_from_dict));
  py::class_<StepControl, std::shared_ptr<StepControl>>(module, "StepControl", py::dynamic_attr())
      .def(py::init<const Options&, size_t>())
      .def("set_parameters", &StepControl::set_parameters)
      .def("renew_parameters", &renew_parameters)
      .def("hooked_parameters", &StepControl::hooked_parameters)
      .def("add_bystanders", &StepControl::add_bystanders)
      .def("add_backup", &StepControl::add_backup)
      .def("check_gradients", &StepControl::check_gradients, py::arg("member"),
           py::arg("measure") = py::none(), py::arg("may_defer") = false, ReleaseGil())
      .def("await_check", &await_check)
      .def("scan", &StepControl::scan, py::arg("member"), py::arg("measure") = py::none(),
           ReleaseGil())
      .def("update_scale", &StepControl::update_scale)
      .def("end_step", &StepControl::end_step)
      .def("adopt_gradients", py::overload_cast<size_t>(&StepControl::adopt_gradients, py::const_))
      .def("note_clearing", &StepControl::note_clearing)
      .def("forget_clearing", &StepControl::forget_clearing)
      .def("forget_gradients", &StepControl::forget_gradients)
      .def("master_params", &StepControl::master_params, ReleaseGil())
      .def_property_readonly("scales", &StepControl::scales)
      .def("state", &state_as_dict)
      .def("restore", &StepControl::restore)
      .def("stats", [](StepControl& control) {
        await_check(control);
        return control.stats();
      });
  py::class_<Restoration>(module, "Restoration")
      .def(py::init())
      .def("add", &Restoration::add)
      .def("finish", &Restoration::finish)
      .def_property_readonly("finished", &Restoration::finished);
  module.def("take_step",
             [](py::object view, StepControl& control, size_t member, const Measure& measure) {
               PythonOptimizer optimizer(std::move(view));
               return take_step(optimizer, control, member, measure);
             });
  module.def("gradient_norm", &gradient_norm, ReleaseGil());
  module.def(
      "clip_gradients",
      [](const Parameters& parameters, double norm, double limit) {
        Parameter::clip(parameters, kernels::clip_factor(norm * norm, limit));
      },
      ReleaseGil());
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
  bind_moments(module);
  bind_step_control(module);
}

}  // namespace mezzo
