find_package(pybind11 3.0 CONFIG REQUIRED)

function(mezzo_add_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Modules share types and translate each other's exceptions only within one pybind11.
  if(MEZZO_TORCH AND EXISTS ${MEZZO_TORCH_PACKAGE}/include/pybind11)
    target_include_directories(${name} SYSTEM BEFORE PRIVATE ${MEZZO_TORCH_PACKAGE}/include)
  endif()
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O2>)
  mezzo_set_warnings(${name})
  mezzo_install(${name})
endfunction()

mezzo_add_module(_core core_module.cc)
target_link_libraries(_core PRIVATE mezzo_core mezzo_report)

if(MEZZO_ONNX)
  mezzo_add_module(_onnx onnx_module.cc)
  target_link_libraries(_onnx PRIVATE mezzo_deploy mezzo_tune mezzo_onnx)
endif()

if(MEZZO_TORCH)
  find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${MEZZO_TORCH_PACKAGE}/lib REQUIRED)
  mezzo_add_module(_torch module_calls.cc python_numbers.cc torch_module.cc torch_training.cc)
  target_link_libraries(_torch PRIVATE mezzo_torch ${TORCH_PYTHON_LIBRARY})

  # Read before _torch is loaded, which another version of torch could not survive.
  file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${MEZZO_TORCH_VERSION}\"\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_built_for.py DESTINATION mezzo)
endif()
