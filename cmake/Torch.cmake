# Finds LibTorch, by preference the one inside the Python that the modules are built for.

if(MEZZO_PYTHON)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(Torch 2.13 REQUIRED HINTS ${torch_package})
# at::parallel_for is inline, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
