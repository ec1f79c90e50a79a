# Finds LibTorch, by preference the one inside the Python that the modules are built for.

include(${CMAKE_CURRENT_LIST_DIR}/mezzo-libtorch.cmake)

set(MEZZO_TORCH_PACKAGE "" CACHE PATH "The folder of torch's Python package")
if(MEZZO_PYTHON AND NOT MEZZO_TORCH_PACKAGE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE MEZZO_TORCH_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
mezzo_find_libtorch("${MEZZO_TORCH_PACKAGE}")
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml torch_requirement REGEX "^torch = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+" oldest_torch "${torch_requirement}")
if(NOT MEZZO_TORCH_VERSION VERSION_GREATER_EQUAL oldest_torch)
  message(FATAL_ERROR "Training needs LibTorch ${oldest_torch} or later. Put it on "
    "CMAKE_PREFIX_PATH, or pass -DMEZZO_TORCH=OFF.")
endif()
# at::parallel_for is inline, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
