# Finds LibTorch, by preference the one inside the Python that the modules are built for.

set(MEZZO_TORCH_PACKAGE "" CACHE PATH "The folder of torch's Python package, as pip installs it")

if(MEZZO_TORCH_PACKAGE)
  # The TorchConfig.cmake of a build for GPUs demands CUDA's toolkit. mezzo links none of that part.
  set(torch_package ${MEZZO_TORCH_PACKAGE})
  include(${torch_package}/share/cmake/Torch/TorchConfigVersion.cmake)
  string(REGEX MATCH "^([0-9]+)\\.([0-9]+)" _ ${PACKAGE_VERSION})
  set(Torch_VERSION_MAJOR ${CMAKE_MATCH_1})
  set(Torch_VERSION_MINOR ${CMAKE_MATCH_2})
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE
    ${torch_package}/include ${torch_package}/include/torch/csrc/api/include)
  target_link_libraries(torch INTERFACE
    ${torch_package}/lib/libtorch_cpu.so ${torch_package}/lib/libc10.so)
else()
  if(MEZZO_PYTHON)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  find_package(Torch 2.13 REQUIRED HINTS ${torch_package})
endif()
# at::parallel_for is inline, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
