#include "torch/devices.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <format>
#include <limits>

#include "kernels/cuda/step.h"
#include "mezzo/error.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

using Gradients = std::span<const kernels::ScaledGradient>;

// A torch that can tell does so in a build without nvcc too. Version 2.11 cannot.
bool is_in_capture(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    const at::DeviceGuard guard(stream.device());  // Or it would make a context on another GPU.
    return kernels::cuda::is_capturing(stream.native_handle());
  }
}

kernels::SelfTest::Outcome run_on(at::Device device, const kernels::SelfTest& self_test,
                                  const kernels::StepKernels& candidates) {
  kernels::SelfTest::Outcome outcome = {.memory = self_test.memory()};
  const at::Tensor bytes =
      at::from_blob(outcome.memory.data(), std::ssize(outcome.memory), at::kByte);
  const at::Tensor copy = bytes.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  outcome.sum_of_squares = self_test.run_in(copy.mutable_data_ptr(), candidates);
  bytes.copy_(copy);
  return outcome;
}

}  // namespace

// Without a lock, since a warning may wait for Python. Two threads at worst both run the self-test.
bool has_kernels(at::Device device) {
  enum Standing : std::uint8_t { untried, failed, passed };
  static std::array<std::atomic<Standing>, std::numeric_limits<at::DeviceIndex>::max()> standings;
  if (!device.is_cuda()) return device.is_cpu();
  std::atomic<Standing>& standing = standings.at(device.index());
  // The self-test waits for the GPU, which a capture forbids.
  if (standing == untried && !is_capturing(device)) {
    const NoAutocast no_autocast;
    standing = passes_self_test(device, step_kernels(device)) ? passed : failed;
  }
  return standing == passed;
}

bool fits_jobs(const at::Tensor& tensor) {
  return find_dtype(tensor.scalar_type()) && is_plain(tensor) &&
         tensor.is_non_overlapping_and_dense() && has_kernels(tensor.device());
}

void run_jobs(at::Device device, const kernels::Jobs& jobs) {
  if (device.is_cpu()) {
    kernels::run(jobs, torch_threads());
    return;
  }
  const at::DeviceGuard guard(device);
  kernels::cuda::launch(jobs, current_stream(device).native_handle());
}

at::Tensor queue_scan(at::Device device, Gradients gradients) {
  if (device.is_cpu()) {
    return at::scalar_tensor(kernels::scan_gradients(gradients, torch_threads()), at::kDouble);
  }
  const at::DeviceGuard guard(device);
  const at::Tensor memory = at::empty(static_cast<int64_t>(kernels::cuda::scan_memory(gradients)),
                                      at::device(device).dtype(at::kDouble));
  kernels::cuda::scan_gradients(gradients, memory.mutable_data_ptr<double>(),
                                current_stream(device).native_handle());
  return memory[0];
}

kernels::StepKernels step_kernels(at::Device device) {
  return {.scan = [=](Gradients all) { return queue_scan(device, all).item<double>(); },
          .run = std::bind_front(&run_jobs, device)};
}

bool passes_self_test(at::Device device, const kernels::StepKernels& candidates) {
  // Less than a vector, and more than a block.
  const kernels::SelfTest self_test(std::array<size_t, 2>{3, 4099});
  std::string fault = "their results differ from the CPU's";
  try {
    const kernels::SelfTest::Outcome expected = self_test.run_on_host(step_kernels(at::kCPU));
    if (run_on(device, self_test, candidates).agrees_with(expected)) return true;
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  warn(std::format(
      "mezzo's kernels failed their self-test on {} ({}), so it uses PyTorch's ops there, which "
      "are "
      "slower. Build mezzo with an nvcc on the PATH that supports both the driver and the build's "
      "compiler; `make test-gpu` checks the kernels alone",
      device.str(), fault));
  return false;
}

// Through the device's interface, so that none of torch's CUDA libraries has to be linked.
c10::Stream current_stream(at::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

bool is_capturing(at::Device device) {
  return device.is_cuda() && is_in_capture(current_stream(device));
}

void refuse_capture_without_warm_up() {
  throw TrainingError(
      "these passes cannot be captured in a CUDA graph before they have run once, because mezzo "
      "sets up memory then that must outlive each replay. Warm up first with the same passes, and "
      "with at least two micro-batches if the graph adds to existing gradients");
}

}  // namespace mezzo
