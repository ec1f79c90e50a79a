#pragma once

// What a program needs in order to call the kernels without torch.

#include <cuda_runtime.h>

#include <cstdio>
#include <memory>
#include <stdexcept>

namespace mezzo::kernels::cuda {

inline void require(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Says which it is, or that there is none.
inline bool find_gpu() {
  cudaDeviceProp properties;
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, 0); error != cudaSuccess) {
    std::printf("No GPU was found (%s). The kernels compiled and linked, but nothing ran.\n",
                cudaGetErrorString(error));
    return false;
  }
  std::printf("On %s\n", properties.name);
  return true;
}

// Filled with zeros.
template <class T>
std::shared_ptr<T> allocate(std::size_t count) {
  T* memory = nullptr;
  require(cudaMalloc(&memory, count * sizeof(T)));
  require(cudaMemset(memory, 0, count * sizeof(T)));
  require(cudaDeviceSynchronize());
  return {memory, cudaFree};
}

// Either side may be on the device. Returns when it is done, with all before it on `stream`.
inline void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  require(cudaStreamSynchronize(stream));
}

}  // namespace mezzo::kernels::cuda
