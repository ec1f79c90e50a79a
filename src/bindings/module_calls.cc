#include "bindings/module_calls.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "bindings/interned.h"
#include "torch/cast/region.h"

namespace mezzo {
namespace {

namespace py = pybind11;

// Never freed, since Python may be gone at exit.
struct Lookups {
  PyObject* module = interned("_module");
  PyObject* model = interned("model");
  PyObject* id = interned("id");
  PyObject* own_forward = interned("_forward");
  PyObject* stand_in = interned("stand_in");
  PyObject* call_with_hooks = interned("call_with_hooks");
  PyObject* forward = interned("forward");
  PyObject* call_impl = interned("_call_impl");

  // What `know_call` has said of torch's `_call_impl`.
  PyObject* known_call = nullptr;
  std::vector<PyObject*> hooks;
  std::vector<PyObject*> global_hooks;
};

Lookups& lookups() {
  static Lookups& all = *new Lookups;
  return all;
}

void know_call(const py::function& call, const py::iterable& hooks,
               const py::iterable& global_hooks) {
  Lookups& names = lookups();
  for (const py::handle name : hooks) names.hooks.push_back(name.inc_ref().ptr());
  for (const py::handle name : global_hooks) names.global_hooks.push_back(name.inc_ref().ptr());
  names.known_call = call.inc_ref().ptr();
}

bool are_empty(PyObject* attributes, std::span<PyObject* const> names) {
  return std::ranges::all_of(names, [&](PyObject* name) {
    PyObject* const hooks = PyDict_GetItem(attributes, name);
    return hooks != nullptr && PyDict_Check(hooks) && PyDict_GET_SIZE(hooks) == 0;
  });
}

// The module of a `ModuleState`, if its call has nothing to do but run its class's `forward`, or
// the stand-in for that.
py::object plain_module(py::handle state) {
  const Lookups& names = lookups();
  const auto model = py::getattr(py::getattr(state, names.model), names.id).cast<std::uint64_t>();
  if (!is_plainly_inside(model) || !py::getattr(state, names.own_forward).is_none()) return {};
  py::object module = py::getattr(state, names.module)();
  if (module.is_none()) return {};
  if (py::getattr(py::type::handle_of(module), names.call_impl).ptr() != names.known_call)
    return {};
  const auto attributes =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module.ptr(), nullptr));
  if (!attributes) throw py::error_already_set();
  const bool is_plain = PyDict_GetItem(attributes.ptr(), names.forward) == state.ptr() &&
                        are_empty(attributes.ptr(), names.hooks) &&
                        are_empty(PyFunction_GET_GLOBALS(names.known_call), names.global_hooks);
  return is_plain ? module : py::object();
}

// (state, *args, **kwargs). pybind11's handling of arguments would cost more than all the rest.
PyObject* call_module(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count,
                      PyObject* keywords) {
  try {
    if (count == 0) throw py::type_error("call_module takes a module's state");
    const py::object module = plain_module(arguments[0]);
    if (!module) {
      return PyObject_VectorcallMethod(lookups().call_with_hooks, arguments, count, keywords);
    }
    const Py_ssize_t size = count + (keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0);
    c10::SmallVector<PyObject*, 16> with_module(arguments, arguments + size);
    with_module[0] = module.ptr();
    py::object forward = py::getattr(arguments[0], lookups().stand_in);
    if (forward.is_none()) forward = py::getattr(py::type::handle_of(module), lookups().forward);
    return PyObject_Vectorcall(forward.ptr(), with_module.data(), count, keywords);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  }
  return nullptr;
}

}  // namespace

void bind_module_calls(py::module_& module) {
  // Through a function without arguments, as Python's own headers cast it.
  auto* const function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&call_module));
  static std::array<PyMethodDef, 2> functions = {
      {{.ml_name = "call_module", .ml_meth = function, .ml_flags = METH_FASTCALL | METH_KEYWORDS},
       {}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw py::error_already_set();
  module.def("know_call", &know_call);
}

}  // namespace mezzo
