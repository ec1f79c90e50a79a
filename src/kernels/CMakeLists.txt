find_package(hwy 1.2 REQUIRED)

mezzo_add_library(kernels
  convert.cc
  extent.cc
  instructions.cc
  spans.cc
  transpose.cc
  conv/bands.cc
  conv/depthwise.cc
  conv/direct.cc
  conv/max_pool.cc
  conv/sliding.cc
  conv/winograd.cc
  gemm/blocks.cc
  gemm/gemm.cc
  gemm/gemv.cc
  gemm/narrow.cc
  gemm/native.cc
  gemm/packed.cc
  gemm/tile.cc
  gemm/tile_amx.cc
  gemm/tile_avx512.cc
  gemm/tile_widening.cc
  nn/activation.cc
  nn/attention.cc
  nn/batch_norm.cc
  nn/cross_entropy.cc
  nn/dropout.cc
  nn/formula.cc
  nn/norm.cc
  nn/pointwise.cc
  nn/recurrence.cc
  nn/reductions.cc
  step/codes.cc
  step/gradients.cc
  step/jobs.cc
  step/self_test.cc
  step/update.cc
  step/weights.cc)
target_link_libraries(mezzo_kernels PRIVATE hwy::hwy)

# The kernels use nothing that tells the AVX-512 variants apart, and keep vectors in arrays, which
# the scalable targets do not allow.
add_library(mezzo_simd_targets INTERFACE)
target_compile_definitions(mezzo_simd_targets INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV|HWY_SCALAR)")
# A sanitizer gets this CPU's best target alone, which takes a third of the time.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=)
  target_compile_options(mezzo_simd_targets INTERFACE -march=native -DHWY_COMPILE_ONLY_STATIC)
endif()
target_link_libraries(mezzo_kernels PRIVATE mezzo_simd_targets)
# A multiplication and an addition are fused only where the code says so.
target_compile_options(mezzo_kernels PRIVATE -ffp-contract=off)
