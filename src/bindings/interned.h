#pragma once

#include <pybind11/pybind11.h>

namespace mezzo {

// A dictionary finds an interned name without comparing any text. It is never freed, since Python
// may be gone at exit.
inline PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }

}  // namespace mezzo
