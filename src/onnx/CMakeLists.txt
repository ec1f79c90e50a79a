find_package(ONNX 1.22 REQUIRED CONFIG)
find_package(Protobuf REQUIRED CONFIG)
find_path(BOOST_GRAPH_INCLUDE_DIR boost/graph/adjacency_list.hpp REQUIRED)

add_library(mezzo_protobuf INTERFACE)
target_link_libraries(mezzo_protobuf INTERFACE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf
  absl::flat_hash_map absl::flat_hash_set)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=)
  # Keeps Abseil's tables laid out as in its library, which has no sanitizer.
  target_compile_definitions(mezzo_protobuf INTERFACE NDEBUG_SANITIZER)
  # With these checks, GCC cannot evaluate Abseil's constant expressions.
  target_compile_options(mezzo_protobuf INTERFACE
    -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)
  # Told of this sanitizer, protobuf writes to a member that libonnx's messages do not have.
  file(CONFIGURE OUTPUT hide_tsan.h
    CONTENT "#include <absl/base/config.h>\n#undef ABSL_HAVE_THREAD_SANITIZER\n")
  target_compile_options(mezzo_protobuf INTERFACE -include${CMAKE_CURRENT_BINARY_DIR}/hide_tsan.h)
endif()

mezzo_add_library(onnx
  # Files and weights
  blob.cc
  elements.cc
  load.cc
  model.cc
  proto.cc
  save.cc
  weights.cc
  wire.cc
  # The graph and its types
  casts.cc
  functions.cc
  graph.cc
  index.cc
  inference.cc
  names.cc
  order.cc
  prepare.cc
  schemas.cc
  # Planning
  claims.cc
  idioms.cc
  magnitudes.cc
  min_cut.cc
  plan.cc
  sizes.cc
  targets.cc
  ties.cc
  # Rewriting
  emulate.cc
  fit.cc
  opset.cc
  restore.cc
  rewrite.cc)
target_include_directories(mezzo_onnx SYSTEM PRIVATE ${BOOST_GRAPH_INCLUDE_DIR})
target_link_libraries(mezzo_onnx PUBLIC mezzo_core mezzo_kernels PRIVATE mezzo_protobuf)
target_compile_options(mezzo_onnx PRIVATE $<$<CONFIG:Release>:-O2>)
