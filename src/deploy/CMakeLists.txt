mezzo_add_library(deploy bench.cc memory.cc session.cc)
target_include_directories(mezzo_deploy SYSTEM PUBLIC $<BUILD_INTERFACE:${ONNXRUNTIME_INCLUDE_DIR}>)
target_link_libraries(mezzo_deploy
  PUBLIC mezzo_tune
  PRIVATE mezzo_onnx)
target_compile_options(mezzo_deploy PRIVATE $<$<CONFIG:Release>:-O2>)
