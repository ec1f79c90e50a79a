add_library(simulated_cuda MODULE device.cc kernels.cc ops.cc)
target_include_directories(simulated_cuda PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(simulated_cuda PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
# With a call for each rounding and each lane, the GPU's work would weigh on the host's time.
set_source_files_properties(kernels.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-mavx2;-mfma;-mf16c;-fvisibility-inlines-hidden;--param=inline-unit-growth=400")
target_link_libraries(simulated_cuda PRIVATE mezzo::libtorch)
mezzo_set_warnings(simulated_cuda)
add_dependencies(mezzo_tests simulated_cuda)

add_library(failing_allocator MODULE failing_allocator.cc)
target_link_libraries(failing_allocator PRIVATE mezzo::libtorch)
mezzo_set_warnings(failing_allocator)
add_dependencies(mezzo_tests failing_allocator)
