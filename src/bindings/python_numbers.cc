#include "bindings/python_numbers.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>

#include "bindings/torch_parts.h"
#include "torch/cast/chosen_types.h"
#include "torch/cast/hints.h"
#include "torch/cast/interception.h"
#include "torch/cast/numbers.h"
#include "torch/devices.h"
#include "torch/masters/storage.h"

namespace mezzo {
namespace {

// Null where ops would keep the types that they are asked for.
const Region* casting_region() {
  const Region* region = current_region();
  const bool casts = region != nullptr && c10::impl::tls_is_dispatch_key_included(kRegionKey) &&
                     (region->in_model || !c10::impl::tls_is_dispatch_key_excluded(kRegionKey));
  return casts && !in_backward() && !in_users_function() ? region : nullptr;
}

std::optional<double> number_in(py::handle value) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  if (!PyLong_Check(value.ptr())) return std::nullopt;
  int overflow = 0;
  return static_cast<double>(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
}

bool has_spoilt_number(py::handle data, Dtype dtype, int depth = 0) {
  constexpr int kDeepest = 8;  // A list may hold itself, which is for torch to report.
  if (const std::optional<double> number = number_in(data)) return is_spoilt(*number, dtype);
  PyObject* const object = data.ptr();
  if (depth == kDeepest ||
      !(PyList_Check(object) || PyTuple_Check(object) || PyRange_Check(object))) {
    return false;
  }
  // NOLINTNEXTLINE(modernize-use-ranges): pybind11's iterator is not one for ranges.
  return std::any_of(data.begin(), data.end(),
                     [&](py::handle item) { return has_spoilt_number(item, dtype, depth + 1); });
}

objobjargproc torchs_assignment() {
  return reinterpret_cast<PyTypeObject*>(THPVariableClass)
      ->tp_base->tp_as_mapping->mp_ass_subscript;
}

int assign_number(PyObject* self, PyObject* index, double number, const Region& region) {
  const at::Tensor& target = THPVariable_Unpack(self);
  const Dtype dtype = dtype_of(target);
  const bool is_wide =
      number > 0 && !is_huge(number) && is_spoilt(number, dtype) && widen_in_place(target, region);
  const py::float_ value(is_wide ? number : fitted_fill(number, dtype));
  const int status = torchs_assignment()(self, index, value.ptr());
  if (is_huge(number)) leave_hint(target, Hint::mask);
  return status;
}

// self[index] = value
int assign(PyObject* self, PyObject* index, PyObject* value) {
  HANDLE_TH_ERRORS
  const at::Tensor& target = THPVariable_Unpack(self);
  const Region* region = is_16_bit(target.scalar_type()) ? casting_region() : nullptr;
  if (region != nullptr && value != nullptr && !has_master(target)) {
    if (THPVariable_Check(value)) make_room_for(THPVariable_Unpack(value), target, *region);
    const double number = number_in(value).value_or(0);
    if (is_huge(number) || is_spoilt(number, dtype_of(target))) {
      return assign_number(self, index, number, *region);
    }
  }
  return torchs_assignment()(self, index, value);
  END_HANDLE_TH_ERRORS_RET(-1)
}

// Each subclass has a copy of the pointer.
void watch_assignments(py::handle type) {
  objobjargproc& slot =
      reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_mapping->mp_ass_subscript;
  if (slot == torchs_assignment()) slot = &assign;
  for (const py::handle subclass : type.attr("__subclasses__")()) watch_assignments(subclass);
}

// `like` is the tensor of `new_tensor`.
void choose_type(const py::list& args, py::dict& kwargs, py::handle like, const Region& region) {
  if (args.empty() && !kwargs.contains("data")) return;
  const py::object data = args.empty() ? py::object(kwargs["data"]) : py::object(args[0]);
  const py::object chosen = kwargs.attr("get")("dtype");
  at::ScalarType type = like ? THPVariable_Unpack(like.ptr()).scalar_type() : at::kFloat;
  if (THPDtype_Check(chosen.ptr())) type = reinterpret_cast<THPDtype*>(chosen.ptr())->scalar_type;
  if (!stands_for_fp32(type, region) ||
      !has_spoilt_number(data, find_dtype(type).value_or(Dtype::fp32))) {
    return;
  }
  kwargs["dtype"] = py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(at::kFloat)));
}

// Python's "vectorcall" for a built-in function or method that makes a tensor from data.
PyObject* construct(PyObject* function, PyObject* const* values, size_t flags, PyObject* names) {
  HANDLE_TH_ERRORS
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  const bool is_method = !PyCFunction_Check(function);
  TORCH_CHECK_TYPE(!is_method || (count > 0 && THPVariable_Check(values[0])), "expected a tensor");
  const py::handle self = is_method ? values[0] : nullptr;
  py::list args;
  py::dict kwargs;
  for (Py_ssize_t i = is_method ? 1 : 0; i < count; ++i) args.append(py::handle(values[i]));
  for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_GET_SIZE(names); ++i) {
    kwargs[py::handle(PyTuple_GET_ITEM(names, i))] = py::handle(values[count + i]);
  }
  if (const Region* region = casting_region()) choose_type(args, kwargs, self, *region);
  const py::object bound = is_method ? py::handle(function).attr("__get__")(self)
                                     : py::reinterpret_borrow<py::object>(function);
  return PyCFunction_Type.tp_call(bound.ptr(), py::tuple(args).ptr(),
                                  kwargs.empty() ? nullptr : kwargs.ptr());
  END_HANDLE_TH_ERRORS
}

// Anything else is someone's wrapper, or has a way of being called that `construct` does not know.
void watch_constructor(py::handle function) {
  PyObject* const object = function.ptr();
  if (PyCFunction_Check(object) && (PyCFunction_GET_FLAGS(object) & METH_VARARGS) != 0) {
    reinterpret_cast<PyCFunctionObject*>(object)->vectorcall = &construct;
  } else if (Py_IS_TYPE(object, &PyMethodDescr_Type)) {
    auto* const method = reinterpret_cast<PyMethodDescrObject*>(object);
    if ((method->d_method->ml_flags & METH_VARARGS) != 0) method->vectorcall = &construct;
  }
}

}  // namespace

void bind_python_numbers(py::module_& module) {
  module.def("watch_assignments", [] { watch_assignments(THPVariableClass); });
  module.def("watch_constructor", &watch_constructor);
  module.def("can_read", [](const at::Tensor& tensor) {
    return is_plain(tensor) && tensor.numel() > 0 && !is_capturing(tensor.device());
  });
  module.def("reads_as_counts", &reads_as_counts);
  module.def("hint_at_positions",
             [](const at::Tensor& each) { leave_hint(each, Hint::positions); });
}

}  // namespace mezzo
