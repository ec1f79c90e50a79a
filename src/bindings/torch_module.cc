// mezzo._torch: regions and their observation, some kernels, and the allocator.

#include "bindings/module_calls.h"
#include "bindings/python_numbers.h"
#include "bindings/torch_parts.h"
#include "core/decision.h"
#include "core/policy_changes.h"
#include "torch/allocator.h"
#include "torch/cast/interception.h"
#include "torch/cast/observer.h"
#include "torch/cast/region.h"
#include "torch/cast/summary.h"
#include "torch/fused/cross_entropy.h"
#include "torch/masters/storage.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/product.h"
#include "torch/routes/tied_gradients.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

void warn_in_python(const std::string& message) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0) throw py::error_already_set();
}

void bind_regions(py::module_& module) {
  py::class_<ThreadState>(module, "ThreadState")
      .def_static("capture", &ThreadState::capture)
      .def("restore", &ThreadState::restore)
      .def("resume", &ThreadState::resume);
  // Entering may wait for the dispatcher's lock, whose holder may be waiting for the GIL.
  module.def(
      "enter_region", [](Dtype dtype, const Policy& policy) { return enter_region(dtype, policy); },
      ReleaseGil());
  module.def("enter_following", &enter_following, ReleaseGil());
  module.def("enter_fp32", &enter_fp32, ReleaseGil());
  module.def(
      "enter_model",
      [](Dtype dtype, const Policy& policy, std::string scope, std::uint64_t model, bool trains) {
        return enter_model({.dtype = dtype,
                            .policy = policy,
                            .scope = std::move(scope),
                            .model = model,
                            .infers = !trains && !at::GradMode::is_enabled()});
      },
      py::arg("dtype"), py::arg("policy"), py::arg("scope"), py::arg("model"),
      py::arg("trains") = false, ReleaseGil());
  module.def("enter_scope", &enter_scope);
  module.def("current_model", [] { return current_region() ? current_region()->model : 0; });
  module.def("leave_regions", &leave_regions);
  module.def("has_scopes", &follows_scopes);
  module.def("find_dead_entries", &find_dead_entries);
  module.def("widens", [](Dtype dtype) { return widens(scalar_type(dtype)); });
  module.def("force_widening", &force_widening);
  module.def("warn_once_of_widening",
             [](Dtype dtype) { warn_once_of_widening(scalar_type(dtype)); });
}

// One digit for each glob in the rules. The policy decides alike wherever these are the same.
std::string scope_class(const Policy& policy, const std::string& scope) {
  std::string digits;
  for (const Rule& rule : policy.changes()->rules) {
    for (const std::string& glob : rule.scopes) digits += scope_matches(glob, scope) ? '1' : '0';
  }
  return digits;
}

// What a compiled graph depends on.
void bind_region_facts(py::module_& module) {
  py::class_<Region>(module, "Region")
      .def_readonly("dtype", &Region::dtype)
      .def_readonly("policy", &Region::policy)
      .def_readonly("scope", &Region::scope)
      .def_readonly("binds_models", &Region::binds_models);
  module.def("current_region",
             [] { return current_region() ? std::optional(*current_region()) : std::nullopt; });
  module.def("in_backward", &in_backward);
  module.def("scope_class", &scope_class);
}

// In the order of its indices, where a kernel can read it. No dispatch mode sees the copy.
at::Tensor on_host(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const NoAutocast no_autocast;
  const at::ScalarType type = find_dtype(tensor.scalar_type()) ? tensor.scalar_type() : at::kFloat;
  const at::Tensor dense = tensor.detach().to_dense().resolve_neg();
  return dense.to(at::kCPU, type, false, dense._is_zerotensor()).contiguous();
}

void bind_observation(py::module_& module) {
  module.def("exchange_observer",
             [](Observer next) { return std::exchange(observer(), std::move(next)); });
  py::class_<Summary>(module, "Summary")
      .def(py::init([](const at::Tensor& tensor, bool has_masks) {
             return summarize(const_span(on_host(tensor)), has_masks, torch_threads());
           }),
           py::arg("tensor"), py::arg("has_masks"))
      .def_readonly_static("lowest_exponent", &Summary::kLowestExponent)
      .def_readonly("exponents", &Summary::exponents)
      .def_readonly("size", &Summary::size)
      .def_readonly("zeros", &Summary::zeros)
      .def_readonly("broken", &Summary::broken)
      .def_readonly("minus_infinities", &Summary::minus_infinities)
      .def_readonly("largest", &Summary::largest)
      .def_property_readonly("norm", &Summary::norm)
      .def("error_from", &Summary::error_from)
      .def("underflow", &Summary::underflow);
  module.def("distance", [](const at::Tensor& values, double scale, const at::Tensor& reference,
                            bool has_masks) {
    TORCH_CHECK_VALUE(values.sizes() == reference.sizes(), "the shapes differ");
    const Distance squares = distance(const_span(on_host(values)), scale,
                                      const_span(on_host(reference)), has_masks, torch_threads());
    return std::tuple(squares.difference, squares.values, squares.reference);
  });
}

void bind_kernels(py::module_& module) {
  module.def("exchange_traced_test", [](std::function<bool(const at::Tensor&)> next) {
    return std::exchange(is_traced_subclass(), std::move(next));
  });
  module.def("is_plain", [](const at::Tensor& t) { return allows_functions(t) && is_plain(t); });
  // `diagnose` pairs each op with that of a run in fp32, so it has to see the same ones.
  module.def("runs_in_16_bits", [] {
    return current_region() != nullptr && current_region()->dtype != Dtype::fp32 && !observer();
  });
  module.def("note_dense_gradient", &note_dense_gradient);
  module.def("write_product", &write_product, ReleaseGil());
  module.def("count_use", &count_use, ReleaseGil());
  module.def("replace_by_slopes", &replace_by_slopes, ReleaseGil());
}

void bind_allocator(py::module_& module) {
  module.def(
      "release_memory",
      [] {
        sweep_masters();
        allocator::release();
      },
      ReleaseGil());
  module.def("disable_allocator", &allocator::disable, ReleaseGil());
  module.def("allocator_bytes_in_use", &allocator::bytes_in_use);
}

}  // namespace
}  // namespace mezzo

PYBIND11_MODULE(_torch, module) {
  pybind11::module_::import("mezzo._core");
  mezzo::set_warning_sink(&mezzo::warn_in_python);
  module.def("torch_dtype", &mezzo::scalar_type);
  mezzo::bind_regions(module);
  mezzo::bind_module_calls(module);
  mezzo::bind_python_numbers(module);
  mezzo::bind_region_facts(module);
  mezzo::bind_observation(module);
  mezzo::bind_kernels(module);
  mezzo::bind_allocator(module);
  mezzo::bind_training(module);
}
