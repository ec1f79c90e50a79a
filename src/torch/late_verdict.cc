#include "torch/late_verdict.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cmath>

#include "torch/tensors.h"

namespace mezzo {
namespace {

std::atomic<bool>& forced() {
  static std::atomic<bool> value = false;
  return value;
}

}  // namespace

LateVerdict::LateVerdict(const at::Tensor& sum_of_squares, std::optional<double> max_grad_norm) {
  const NoAutocast no_autocast;
  const at::Device device = sum_of_squares.device();
  const at::DeviceGuard guard(device);
  on_host_ = at::empty({}, at::dtype(at::kDouble).pinned_memory(!device.is_cpu()));
  on_host_.copy_(sum_of_squares, /*non_blocking=*/true);
  if (!device.is_cpu()) {
    copied_.emplace(device.type())
        .record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
  const at::Tensor norm = sum_of_squares.sqrt();
  finite_ = norm.lt(INFINITY);
  const at::Tensor clip = at::full_like(norm, max_grad_norm.value_or(1));
  if (max_grad_norm) clip.div_(norm.add(kNormEpsilon)).clamp_max_(1);
  clip_ = at::where(finite_, clip, NAN).to(at::kFloat);
}

double LateVerdict::await() {
  if (copied_) copied_->synchronize();
  const double sum = *on_host_.const_data_ptr<double>();
  if (std::isfinite(sum)) return sum;
  const NoAutocast no_autocast;
  for (const at::Tensor& counter : counters_) {
    const c10::InferenceMode mode(counter.is_inference());
    counter.sub_(1);
  }
  return sum;
}

bool judges_late(at::Device device) { return device.is_cuda() || forced(); }

void force_late_verdicts(bool force) { forced() = force; }

}  // namespace mezzo
