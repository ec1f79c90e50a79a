#pragma once

#include <pybind11/pybind11.h>

#include <cerrno>
#include <exception>
#include <filesystem>

namespace mezzo {

// Raises the OSError that Python would have. Any other exception passes.
// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
inline void translate_file_errors(std::exception_ptr pending) {
  try {
    if (pending) std::rethrow_exception(pending);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

}  // namespace mezzo
