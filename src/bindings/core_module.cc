// mezzo._core: the policy, without torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/file_errors.h"
#include "core/decision.h"
#include "core/formats.h"
#include "core/loss_scaler.h"
#include "core/op_table.h"
#include "core/weight_type.h"

namespace py = pybind11;

namespace mezzo {
namespace {

void bind_policy(py::module_& module) {
  py::class_<Policy>(module, "Policy")
      .def(py::init([](std::string_view toml) {
        return Policy(std::make_shared<const PolicyChanges>(read_policy(toml, "")));
      }))
      .def_static("load", &Policy::load)
      .def("save", &Policy::save)
      .def("explain", &Policy::explain)
      .def("weight_type",
           [](const Policy& policy, Dtype dtype, const std::vector<std::string>& classes,
              std::string_view path, std::int64_t dimensions) {
             return weight_type(policy, dtype, classes, path, dimensions);
           })
      .def_property_readonly("toml", [](const Policy& policy) { return policy.changes()->toml; })
      .def_property_readonly("has_scopes", &has_scopes);
  module.def("known_ops", [] {
    std::map<std::string, std::string> families;
    for (const KnownOp& op : known_ops()) families[op.name] = op.family;
    return families;
  });
}

void bind_loss_scale(py::module_& module) {
  py::class_<LossScale>(module, "LossScale")
      .def(py::init())
      .def_readwrite("init_scale", &LossScale::init_scale)
      .def_readwrite("growth_factor", &LossScale::growth_factor)
      .def_readwrite("backoff_factor", &LossScale::backoff_factor)
      .def_readwrite("growth_interval", &LossScale::growth_interval)
      .def_readwrite("min_scale", &LossScale::min_scale)
      .def_readwrite("max_scale", &LossScale::max_scale)
      .def_readwrite("patience", &LossScale::patience)
      .def("validate", [](const LossScale& settings) { validate(settings); });
}

}  // namespace
}  // namespace mezzo

PYBIND11_MODULE(_core, module) {
  using mezzo::Dtype;
  py::register_local_exception_translator(&mezzo::translate_file_errors);
  py::enum_<Dtype>(module, "Dtype")
      .value("fp32", Dtype::fp32)
      .value("fp16", Dtype::fp16)
      .value("bf16", Dtype::bf16);
  module.def("parse_dtype", &mezzo::parse_dtype);
  module.def("require_16_bits", &mezzo::require_16_bits);
  mezzo::bind_policy(module);
  mezzo::bind_loss_scale(module);
}
