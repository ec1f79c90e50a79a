#pragma once

// Note [Calls that have nothing to do]
// Each module of an initialized model checks its region when it is called, and nearly always finds
// that it is in the right one already. In Python those checks would add 5% to the host's time for a
// forward pass, which bounds many steps on a GPU. So `call_module` makes them here. If the module
// also has no hooks, torch's own `_call_impl` would only run `forward`, and so that runs at once.

#include <pybind11/pybind11.h>

namespace mezzo {

void bind_module_calls(pybind11::module_& module);

}  // namespace mezzo
