# CUDA's runtime is linked in, so the library loads on a machine without CUDA.
mezzo_add_library(cuda step.cu)
# A multiplication and an addition are fused only where the code says so. gpu.mk has the same flags.
target_compile_options(mezzo_cuda PRIVATE --expt-relaxed-constexpr --fmad=false)
set_target_properties(mezzo_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
