#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "kernels/cuda/step.h"
#include "kernels/cuda/threads.h"

namespace mezzo::kernels::cuda {
namespace {

__device__ void store_block_sum(double part, double* to) {
  const double sum = cub::BlockReduce<double, kThreads>().Sum(part);
  if (threadIdx.x == 0) *to = sum;
}

// Without __grid_constant__, each thread would copy the whole batch in order to index it.
__global__ void __launch_bounds__(kThreads)
    scan(const __grid_constant__ Batch<ScanJob> batch, double* sums) {
  store_block_sum(scan_by_thread(batch, blockIdx.x, threadIdx.x), sums + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    add_up(const double* sums, size_t count, double* total) {
  double part = 0;
  for (size_t i = threadIdx.x; i < count; i += kThreads) part += sums[i];
  store_block_sum(part, total);
}

__global__ void __launch_bounds__(kThreads)
    unscale(const __grid_constant__ Batch<UnscaleJob> batch) {
  unscale_by_thread(batch, blockIdx.x, threadIdx.x);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) update(const __grid_constant__ Batch<Job> batch) {
  update_by_thread(batch, blockIdx.x, threadIdx.x);
}

void require_launched() {
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA refused a kernel: ") + cudaGetErrorString(error));
  }
}

}  // namespace

size_t scan_memory(std::span<const ScaledGradient> gradients) {
  size_t blocks = 0;
  for (const ScaledGradient& gradient : gradients) {
    blocks += divide_up(gradient.values.size, ScanJob::kBlockSize);
  }
  return 1 + blocks;
}

void scan_gradients(std::span<const ScaledGradient> gradients, double* memory, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  double* const sums = memory + 1;
  size_t count = 0;
  for_each_batch(gradients, [&](const Batch<ScanJob>& batch) {
    scan<<<batch.blocks(), kThreads, 0, queue>>>(batch, sums + count);
    require_launched();
    count += batch.blocks();
  });
  add_up<<<1, kThreads, 0, queue>>>(sums, count, memory);
  require_launched();
}

void unscale_gradients(std::span<const Unscaling> jobs, void* stream) {
  for_each_batch(jobs, [&](const Batch<UnscaleJob>& batch) {
    unscale<<<batch.blocks(), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(batch);
    require_launched();
  });
}

void apply_updates(std::span<const Update> updates, void* stream) {
  for_each_batch(updates, [&](const auto& batch) {
    update<<<batch.blocks(), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(batch);
    require_launched();
  });
}

}  // namespace mezzo::kernels::cuda
