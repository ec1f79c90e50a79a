add_library(simulated_cuda MODULE device.cc kernels.cc ops.cc)
target_include_directories(simulated_cuda PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(simulated_cuda PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
# Every CPU that runs torch at a useful speed has these. Without them each rounding is a call.
set_source_files_properties(kernels.cc PROPERTIES COMPILE_OPTIONS "-O2;-mfma;-mf16c")
target_link_libraries(simulated_cuda PRIVATE mezzo::libtorch)
mezzo_set_warnings(simulated_cuda)
add_dependencies(mezzo_tests simulated_cuda)
