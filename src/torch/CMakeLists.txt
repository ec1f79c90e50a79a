mezzo_add_library(torch
  allocator.cc
  devices.cc
  tensors.cc
  warnings.cc
  cast/arguments.cc
  cast/averages.cc
  cast/call.cc
  cast/casting.cc
  cast/chosen_types.cc
  cast/hints.cc
  cast/interception.cc
  cast/masks.cc
  cast/numbers.cc
  cast/op_facts.cc
  cast/operand_casts.cc
  cast/region.cc
  cast/softmax.cc
  cast/summary.cc
  cast/value_facts.cc
  fused/activation.cc
  fused/attention.cc
  fused/batch_norm.cc
  fused/cross_entropy.cc
  fused/dropout.cc
  fused/max_pool.cc
  fused/norm.cc
  fused/recurrence.cc
  libtorch/autocast.cc
  libtorch/checkpoint.cc
  libtorch/optimizer.cc
  libtorch/optimizer_view.cc
  masters/edit_kernels.cc
  masters/edits.cc
  masters/storage.cc
  masters/values.cc
  routes/attention.cc
  routes/cells.cc
  routes/convolution.cc
  routes/convolution_methods.cc
  routes/embedding.cc
  routes/exact_sums.cc
  routes/general.cc
  routes/graph_ops.cc
  routes/native.cc
  routes/norm.cc
  routes/overlapping_views.cc
  routes/product.cc
  routes/recomputation.cc
  routes/repeated_uses.cc
  routes/sparse.cc
  routes/table.cc
  routes/tied_gradients.cc
  routes/widening.cc
  step/buffer_backup.cc
  step/deferred_check.cc
  step/driver.cc
  step/fused_step.cc
  step/gradient_scan.cc
  step/master.cc
  step/moments.cc
  step/parameter.cc
  step/parameter_hooks.cc
  step/preparation.cc
  step/retyping.cc
  step/scale_loss.cc
  step/scaled_gradients.cc
  step/step_control.cc)
target_link_libraries(mezzo_torch
  PUBLIC mezzo_core mezzo::libtorch PRIVATE mezzo_kernels OpenMP::OpenMP_CXX)
# The headers of torch.func include it, but torch does not ship it.
find_package(nlohmann_json 3.11 REQUIRED)
target_link_libraries(mezzo_torch PRIVATE nlohmann_json::nlohmann_json)
# No inner loop lives here, and torch's headers are slow to parse and to optimise.
target_compile_options(mezzo_torch PRIVATE $<$<CONFIG:Release>:-O2>)
# Each op passes through many small functions here, which should not go through the linker's tables.
target_compile_options(mezzo_torch PRIVATE
  -fno-plt -fno-semantic-interposition -fvisibility-inlines-hidden)
target_precompile_headers(mezzo_torch PRIVATE <ATen/ATen.h> <torch/csrc/autograd/custom_function.h>)
# But for this one, which is free of them.
set_source_files_properties(cast/summary.cc PROPERTIES
  COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)
if(MEZZO_CUDA)
  target_link_libraries(mezzo_torch PRIVATE mezzo_cuda)
else()
  target_sources(mezzo_torch PRIVATE ../kernels/cuda/without_nvcc.cc)
  set_source_files_properties(../kernels/cuda/without_nvcc.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
