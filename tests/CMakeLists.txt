# `mezzo_tests` builds all of these, and the examples.

find_package(GTest REQUIRED)
find_package(hwy REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

add_custom_target(mezzo_tests)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples examples)

function(mezzo_add_test folder)
  set(target test_${folder})
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE sources)
  add_executable(${target} ${sources})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE
    MEZZO_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(${target} PRIVATE mezzo_${folder} GTest::gmock GTest::gtest_main)
  mezzo_set_warnings(${target})
  add_dependencies(mezzo_tests ${target})
  add_test(NAME ${folder} COMMAND ${target})
  set_tests_properties(${folder} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

mezzo_add_test(core arena_test.cc loss_scaler_test.cc policy_test.cc text_test.cc)
target_link_libraries(test_core PRIVATE ${RAPIDCHECK_LIBRARY})

mezzo_add_test(kernels convert_test.cc extent_test.cc cuda/threads_test.cc
  gemm/gemm_test.cc gemm/narrow_test.cc gemm/packed_test.cc gemm/tile_test.cc
  conv/direct_test.cc conv/sliding_test.cc nn/pointwise_test.cc nn/reductions_test.cc
  step/buffers_test.cc step/codes_test.cc step/gradients_test.cc step/weights_test.cc)
target_link_libraries(test_kernels PRIVATE hwy::hwy mezzo_simd_targets)
target_compile_options(test_kernels PRIVATE -ffp-contract=off)

if(MEZZO_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(test_cuda kernels/cuda/gpu_test.cc)
  add_executable(bench_cuda ${PROJECT_SOURCE_DIR}/benchmarks/gpu/cuda_step.cc)
  foreach(target test_cuda bench_cuda)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_compile_options(${target} PRIVATE -O1 -ffp-contract=off)
    target_link_libraries(${target} PRIVATE mezzo_cuda mezzo_kernels CUDA::cudart_static)
    mezzo_set_warnings(${target})
    add_dependencies(mezzo_tests ${target})
  endforeach()
  add_test(NAME cuda COMMAND test_cuda)
  set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION "No GPU was found")
endif()

if(MEZZO_ONNX)
  mezzo_add_test(report document_test.cc page_test.cc summary_test.cc text_test.cc)
  mezzo_add_test(onnx plan/min_cut_test.cc)
  mezzo_add_test(tune interface_test.cc data/feeds_test.cc data/npz_test.cc
    data/synthetic_test.cc search/search_test.cc)
  find_package(libzip REQUIRED CONFIG)
  target_link_libraries(test_tune PRIVATE mezzo_onnx mezzo_protobuf libzip::zip)

  mezzo_add_test(provider program/plan_test.cc program/team_test.cc)
  target_link_libraries(test_provider PRIVATE mezzo_provider_parts)

  # tests/webgpu runs it with the newest ONNX Runtime.
  add_executable(open_session deploy/open_session.cc)
  target_include_directories(open_session PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(open_session PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(open_session PRIVATE mezzo_deploy)
  mezzo_set_warnings(open_session)

  add_dependencies(mezzo_tests open_session run_in_bf16)
  add_test(NAME onnx_example
    COMMAND run_in_bf16 ${PROJECT_SOURCE_DIR}/examples/small_cnn.onnx small_cnn_bf16.onnx)
endif()

if(MEZZO_TORCH)
  mezzo_add_test(torch fused/fused_test.cc libtorch/optimizer_test.cc step/update_test.cc)
  target_link_libraries(test_torch PRIVATE mezzo_kernels hwy::hwy mezzo_simd_targets)

  if(MEZZO_PYTHON)
    add_subdirectory(simulator)
  endif()

  add_dependencies(mezzo_tests train_classifier)
  add_test(NAME torch_example COMMAND train_classifier)
endif()
