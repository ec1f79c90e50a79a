# Decides whether the GPU's kernels are built: by default, if there is an nvcc that can.

if(NOT DEFINED MEZZO_CUDA OR MEZZO_CUDA)
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  # Any newer GPU compiles this one's PTX when it first runs it. CUDAARCHS names others,
  # as scripts/build_backend.py does for a wheel.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75)
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
  endif()
endif()
# The kernels take more than 4 KiB of arguments, which 12.1 was the first to allow.
set(has_nvcc OFF)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
  set(has_nvcc ON)
endif()
option(MEZZO_CUDA "Build the GPU's kernels, which needs nvcc" ${has_nvcc})
if(MEZZO_CUDA AND NOT has_nvcc)
  message(FATAL_ERROR "MEZZO_CUDA needs nvcc 12.1 or later, in a version that supports "
    "${CMAKE_CUDA_HOST_COMPILER}. Put it on the PATH, or pass -DMEZZO_CUDA=OFF.")
endif()
