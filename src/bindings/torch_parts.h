#pragma once

// The parts of mezzo._torch.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace mezzo {

namespace py = pybind11;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// Masters and the step.
void bind_training(py::module_& module);

}  // namespace mezzo
