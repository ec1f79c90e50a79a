find_package(libzip REQUIRED CONFIG)

mezzo_add_library(tune
  # Samples
  cast_array.cc
  conform.cc
  feeds.cc
  inputs.cc
  npy.cc
  npz.cc
  synthetic.cc
  synthetic_shapes.cc
  test_data.cc
  # Running and comparing
  distance.cc
  growth.cc
  judge.cc
  probe.cc
  running.cc
  runtime.cc
  session.cc
  values.cc
  # <mezzo/onnx.h>
  cautions.cc
  describe.cc
  jobs.cc
  search.cc
  tuning.cc)
target_include_directories(mezzo_tune SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(mezzo_tune
  PUBLIC mezzo_core mezzo_report
  PRIVATE mezzo_onnx mezzo_protobuf libzip::zip ${CMAKE_DL_LIBS})
target_compile_options(mezzo_tune PRIVATE $<$<CONFIG:Release>:-O2>)
# Its loops are written for the compiler to vectorise.
set_source_files_properties(probe.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
