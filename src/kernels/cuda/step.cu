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
    scan(const __grid_constant__ Batch<ScaledGradient> batch, double* sums) {
  store_block_sum(scan_by_thread(batch, blockIdx.x, threadIdx.x), sums + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    add_up(const double* sums, size_t count, double* total) {
  double part = 0;
  for (size_t i = threadIdx.x; i < count; i += kThreads) part += sums[i];
  store_block_sum(part, total);
}

__device__ std::int32_t largest_in_warp(std::int32_t value) {
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(0xFFFF'FFFF, value, distance));
  }
  return value;
}

template <class Job>
__global__ void __launch_bounds__(kThreads) run_jobs(const __grid_constant__ Batch<Job> batch) {
  const Share share = batch.share_of(blockIdx.x);
  const Job& job = batch.jobs[share.job];
  if constexpr (std::is_same_v<Job, Rollback>) {
    job.run(threadIdx.x, kThreads, [](bool found) { return __syncthreads_or(found) != 0; });
  } else if constexpr (kIsCoded<Job>) {
    run_in_warp<1>(job, share, threadIdx.x, [](std::int32_t own) { return largest_in_warp(own); });
  } else {
    run_by_thread(job, share, threadIdx.x);
  }
}

void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA refused a call: ") + cudaGetErrorString(error));
}

}  // namespace

void scan_gradients(std::span<const ScaledGradient> gradients, double* memory, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  double* const sums = memory + 1;
  size_t count = 0;
  for_each_batch(gradients, [&](const Batch<ScaledGradient>& batch) {
    scan<<<batch.blocks(), kThreads, 0, queue>>>(batch, sums + count);
    require(cudaGetLastError());
    count += batch.blocks();
  });
  add_up<<<1, kThreads, 0, queue>>>(sums, count, memory);
  require(cudaGetLastError());
}

void launch(const Jobs& jobs, void* stream) {
  for_each_batch(jobs, [&](const auto& batch) {
    run_jobs<<<batch.blocks(), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(batch);
    require(cudaGetLastError());
  });
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // With a driver that is too old for this runtime, the self-test of the kernels says so.
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) != cudaSuccess) {
    cudaGetLastError();
  }
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace mezzo::kernels::cuda
