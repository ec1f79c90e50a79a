#include "torch/devices.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <atomic>
#include <format>
#include <limits>

#include "kernels/cuda/step.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

using Gradients = std::span<const kernels::ScaledGradient>;
using Unscalings = std::span<const kernels::Unscaling>;
using Updates = std::span<const kernels::Update>;

#ifdef MEZZO_CUDA
// Through the device's interface, so that none of torch's CUDA libraries has to be linked.
void* current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

at::Tensor scan_on_gpu(at::Device device, Gradients gradients) {
  const at::DeviceGuard guard(device);
  const at::Tensor memory = at::empty(static_cast<int64_t>(kernels::cuda::scan_memory(gradients)),
                                      at::device(device).dtype(at::kDouble));
  kernels::cuda::scan_gradients(gradients, memory.mutable_data_ptr<double>(),
                                current_stream(device));
  return memory[0];
}

void update_on_gpu(at::Device device, Updates updates) {
  const at::DeviceGuard guard(device);
  kernels::cuda::apply_updates(updates, current_stream(device));
}

void unscale_on_gpu(at::Device device, Unscalings jobs) {
  const at::DeviceGuard guard(device);
  kernels::cuda::unscale_gradients(jobs, current_stream(device));
}

// Without a lock, since a warning may wait for Python. Two threads at worst both run the trial.
bool has_kernels(at::Device device) {
  enum Standing : std::uint8_t { untried, failed, passed };
  static std::array<std::atomic<Standing>, std::numeric_limits<at::DeviceIndex>::max()> standings;
  if (!device.is_cuda()) return false;
  std::atomic<Standing>& standing = standings.at(device.index());
  if (standing == untried) standing = passes_trial(device, step_kernels(device)) ? passed : failed;
  return standing == passed;
}
#else
bool has_kernels(at::Device device) {
  static std::atomic<bool> warned = false;
  if (device.is_cuda() && !warned.exchange(true)) {
    warn(
        "this mezzo was built without its GPU kernels, so steps there use PyTorch's ops, which are "
        "slower. Build it again with an nvcc on the PATH that supports the build's compiler");
  }
  return false;
}
#endif

kernels::Trial::Outcome run_on(at::Device device, const kernels::Trial& trial,
                               const kernels::StepKernels& candidates) {
  kernels::Trial::Outcome outcome = {.memory = trial.memory()};
  const at::Tensor bytes =
      at::from_blob(outcome.memory.data(), std::ssize(outcome.memory), at::kByte);
  const at::Tensor copy = bytes.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  outcome.sum_of_squares = trial.run_in(copy.mutable_data_ptr(), candidates);
  bytes.copy_(copy);
  return outcome;
}

}  // namespace

bool fits_step(const at::Tensor& tensor) {
  return is_plain(tensor) && find_dtype(tensor.scalar_type()) &&
         tensor.is_non_overlapping_and_dense() && (tensor.is_cpu() || has_kernels(tensor.device()));
}

kernels::StepKernels step_kernels([[maybe_unused]] at::Device device) {
#ifdef MEZZO_CUDA
  if (device.is_cuda()) {
    return {.scan = [=](Gradients all) { return scan_on_gpu(device, all).item<double>(); },
            .update = std::bind_front(&update_on_gpu, device),
            .unscale = std::bind_front(&unscale_on_gpu, device)};
  }
#endif
  return {.scan = [](Gradients all) { return kernels::scan_gradients(all, torch_threads()); },
          .update = [](Updates all) { kernels::apply_updates(all, torch_threads()); },
          .unscale = [](Unscalings all) { kernels::unscale_gradients(all, torch_threads()); }};
}

at::Tensor queue_scan(at::Device device, Gradients gradients) {
#ifdef MEZZO_CUDA
  if (device.is_cuda()) return scan_on_gpu(device, gradients);
#endif
  return at::scalar_tensor(step_kernels(device).scan(gradients), at::kDouble);
}

bool passes_trial(at::Device device, const kernels::StepKernels& candidates) {
  // Less than a vector, and more than a block.
  const kernels::Trial trial(std::array<size_t, 2>{3, 4099});
  std::string fault = "their results differ from the CPU's";
  try {
    const kernels::Trial::Outcome expected = trial.run_on_host(step_kernels(at::kCPU));
    if (run_on(device, trial, candidates).agrees_with(expected)) return true;
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  warn(std::format(
      "mezzo's kernels for the optimizer's step failed their trial on {} ({}), so steps there use "
      "PyTorch's ops, which are slower. Build mezzo with a CUDA toolkit that the driver supports; "
      "`make test-gpu` checks the kernels alone",
      device.str(), fault));
  return false;
}

}  // namespace mezzo
