# ONNX Runtime loads this library, so only its header is needed here.
add_library(mezzo_provider_parts OBJECT
  graph.cc
  idioms.cc
  partition.cc
  plugin.cc
  ops/attention.cc
  ops/convolution.cc
  ops/elementwise.cc
  ops/filtering.cc
  ops/integers.cc
  ops/matmul.cc
  ops/movement.cc
  ops/norms.cc
  ops/op.cc
  ops/pooling.cc
  ops/product.cc
  ops/recurrent.cc
  ops/reductions.cc
  ops/resize.cc
  ops/rotary.cc
  ops/views.cc
  ops/windows.cc
  program/copy.cc
  program/fusion.cc
  program/memory.cc
  program/plan.cc
  program/planner.cc
  program/program.cc
  program/remap.cc
  program/runner.cc
  program/sizes.cc
  program/sweep.cc
  program/team.cc
  program/tensor.cc
  program/translate.cc
  program/transposing.cc)
target_include_directories(mezzo_provider_parts PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(mezzo_provider_parts SYSTEM PUBLIC
  ${BOOST_GRAPH_INCLUDE_DIR} ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(mezzo_provider_parts PUBLIC mezzo_kernels)
target_precompile_headers(mezzo_provider_parts PRIVATE
  <algorithm> <deque> <format> <functional> <map> <memory> <mutex> <optional> <ranges> <variant>
  <boost/container/small_vector.hpp>)
target_compile_definitions(mezzo_provider_parts PRIVATE MEZZO_VERSION="${PROJECT_VERSION}")
target_compile_options(mezzo_provider_parts PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(mezzo_provider_parts PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
mezzo_set_warnings(mezzo_provider_parts)

mezzo_add_library(provider $<TARGET_OBJECTS:mezzo_provider_parts>)
target_link_libraries(mezzo_provider PRIVATE mezzo_kernels)
# The runtime's threads may outlive the plugin, and then free their working memory with its code.
target_link_options(mezzo_provider PRIVATE LINKER:-z,nodelete)
