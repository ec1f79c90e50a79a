mezzo_add_library(torch
  # Op casting
  call.cc
  casting.cc
  interception.cc
  op_facts.cc
  operand_casts.cc
  region.cc
  summary.cc
  tensors.cc
  warnings.cc
  # Routes
  attention.cc
  convolution.cc
  convolution_methods.cc
  exact_sums.cc
  general_routes.cc
  norm_routes.cc
  product.cc
  recomputation.cc
  widening.cc
  # Fused ops
  cross_entropy.cc
  dropout.cc
  fused_attention.cc
  norm.cc
  recurrence.cc
  # Masters and the step
  buffer_backup.cc
  devices.cc
  fused_step.cc
  late_verdict.cc
  master.cc
  parameter.cc
  preparation.cc
  step_control.cc
  # <mezzo/torch.h>
  allocator.cc
  autocast.cc
  libtorch_checkpoint.cc
  libtorch_steps.cc
  optimizer.cc)
target_link_libraries(mezzo_torch
  PUBLIC mezzo_core mezzo::libtorch PRIVATE mezzo_kernels OpenMP::OpenMP_CXX)
# No inner loop lives here, and torch's headers are slow to parse and to optimise.
target_compile_options(mezzo_torch PRIVATE $<$<CONFIG:Release>:-O2>)
target_precompile_headers(mezzo_torch PRIVATE <ATen/ATen.h> <torch/csrc/autograd/custom_function.h>)
# But for this one, which is free of them.
set_source_files_properties(summary.cc PROPERTIES
  COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)
if(MEZZO_CUDA)
  target_link_libraries(mezzo_torch PRIVATE mezzo_cuda)
else()
  target_sources(mezzo_torch PRIVATE ../kernels/cuda/without_nvcc.cc)
  set_source_files_properties(../kernels/cuda/without_nvcc.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
