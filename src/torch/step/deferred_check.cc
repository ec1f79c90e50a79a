#include "torch/step/deferred_check.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

constexpr double kOnItsWay = -1;  // No sum of squares has this value.

std::atomic<bool>& forced() {
  static std::atomic<bool> value = false;
  return value;
}

}  // namespace

DeferredCheck::DeferredCheck(const at::Tensor& sum_of_squares, double max_grad_norm) {
  const NoAutocast no_autocast;
  const at::Device device = sum_of_squares.device();
  const at::DeviceGuard guard(device);
  on_host_ = at::empty({}, at::dtype(at::kDouble).pinned_memory(!device.is_cpu()));
  *on_host_.mutable_data_ptr<double>() = kOnItsWay;
  on_host_.copy_(sum_of_squares, /*non_blocking=*/true);
  if (!device.is_cpu()) copied_.emplace(device.type()).record(current_stream(device));
  clip_ = at::empty({}, at::device(device).dtype(at::kFloat));
  const kernels::Clip job = {.sum_of_squares = sum_of_squares.const_data_ptr<double>(),
                             .max_norm = max_grad_norm,
                             .factor = clip_.mutable_data_ptr<float>()};
  run_jobs(device, std::span(&job, 1));
}

double DeferredCheck::await() {
  // CUDA forbids waiting for an event during a capture, but not watching the memory.
  if (copied_ && !is_capturing(clip_.device())) copied_->synchronize();
  const volatile double* const arriving = on_host_.const_data_ptr<double>();
  while (*arriving == kOnItsWay) std::this_thread::yield();
  const double sum = *arriving;
  if (std::isfinite(sum)) return sum;
  const NoAutocast no_autocast;
  for (const at::Tensor& counter : counters_) {
    const c10::InferenceMode mode(counter.is_inference());
    counter.sub_(1);
  }
  return sum;
}

bool defers_checks(at::Device device) {
  return device.is_cpu() ? forced().load() : has_kernels(device);
}

void force_deferred_checks(bool force) { forced() = force; }

}  // namespace mezzo
