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
  graph/casts.cc
  graph/functions.cc
  graph/graph.cc
  graph/index.cc
  graph/inference.cc
  graph/names.cc
  graph/order.cc
  graph/prepare.cc
  graph/schemas.cc
  io/blob.cc
  io/elements.cc
  io/load.cc
  io/model.cc
  io/proto.cc
  io/save.cc
  io/weights.cc
  io/wire.cc
  plan/constraints.cc
  plan/fusions.cc
  plan/idioms.cc
  plan/magnification.cc
  plan/magnitudes.cc
  plan/min_cut.cc
  plan/operand_types.cc
  plan/plan.cc
  plan/sizes.cc
  plan/sums.cc
  plan/targets.cc
  rewrite/emulate.cc
  rewrite/opset.cc
  rewrite/provider_fallback.cc
  rewrite/restore.cc
  rewrite/rewrite.cc
  rewrite/split.cc)
target_include_directories(mezzo_onnx SYSTEM PRIVATE ${BOOST_GRAPH_INCLUDE_DIR})
target_link_libraries(mezzo_onnx PUBLIC mezzo_core mezzo_kernels PRIVATE mezzo_protobuf)
target_compile_options(mezzo_onnx PRIVATE $<$<CONFIG:Release>:-O2>)
