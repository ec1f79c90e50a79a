find_package(libzip REQUIRED CONFIG)

mezzo_add_library(tune
  cautions.cc
  describe.cc
  folders.cc
  jobs.cc
  outputs.cc
  data/cast_array.cc
  data/conform.cc
  data/feeds.cc
  data/inputs.cc
  data/npy.cc
  data/npz.cc
  data/synthetic.cc
  data/synthetic_shapes.cc
  data/test_data.cc
  metrics/channels.cc
  metrics/distance.cc
  metrics/scoring.cc
  metrics/spectral.cc
  run/growth.cc
  run/judge.cc
  run/plugin.cc
  run/probe.cc
  run/providers.cc
  run/runner.cc
  run/running.cc
  run/runtime.cc
  run/session.cc
  run/values.cc
  search/node_names.cc
  search/search.cc
  search/tuning.cc
  sums/formulas.cc
  sums/narrow_sums.cc
  sums/products.cc
  sums/reductions.cc
  sums/sites.cc
  sums/windows.cc)
target_include_directories(mezzo_tune SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(mezzo_tune
  PUBLIC mezzo_core mezzo_report
  PRIVATE mezzo_onnx mezzo_protobuf mezzo_provider libzip::zip ${CMAKE_DL_LIBS})
target_compile_options(mezzo_tune PRIVATE $<$<CONFIG:Release>:-O2>)
# Its loops are written for the compiler to vectorise.
set_source_files_properties(run/probe.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
