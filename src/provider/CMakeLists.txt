# ONNX Runtime loads this library, and it loads oneDNN, so only their headers are needed here.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)

add_library(mezzo_provider_parts OBJECT
  graph.cc
  idioms.cc
  partition.cc
  plugin.cc
  ops/convolution.cc
  ops/matmul.cc
  ops/onednn.cc
  ops/product.cc
  ops/rows.cc
  ops/views.cc
  ops/windows.cc
  program/builder.cc
  program/program.cc
  program/sweep.cc
  program/tensor.cc
  program/translate.cc)
target_include_directories(mezzo_provider_parts PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(mezzo_provider_parts SYSTEM PUBLIC
  ${ONEDNN_INCLUDE_DIR} ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(mezzo_provider_parts PUBLIC mezzo_kernels ${CMAKE_DL_LIBS})
target_compile_definitions(mezzo_provider_parts PRIVATE MEZZO_VERSION="${PROJECT_VERSION}")
target_compile_options(mezzo_provider_parts PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(mezzo_provider_parts PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
mezzo_set_warnings(mezzo_provider_parts)

mezzo_add_library(provider $<TARGET_OBJECTS:mezzo_provider_parts>)
target_link_libraries(mezzo_provider PRIVATE mezzo_kernels ${CMAKE_DL_LIBS})
# The runtime's threads may outlive the plugin, and then free their working memory with its code.
target_link_options(mezzo_provider PRIVATE LINKER:-z,nodelete)
