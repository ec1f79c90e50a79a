#pragma once

// Note [Numbers that no op sees]
// `x[mask] = -1e9` and `torch.tensor(positions, dtype=x.dtype)` round Python's numbers before they
// call any op. So mezzo steps in front of those functions. It changes the pointers through which
// Python calls them, and not the functions themselves: Dynamo, TorchScript and tensor subclasses
// know those by their identity, and a wrapper in Python would slow down every call in the process.

#include <pybind11/pybind11.h>

namespace mezzo {

void bind_python_numbers(pybind11::module_& module);

}  // namespace mezzo
