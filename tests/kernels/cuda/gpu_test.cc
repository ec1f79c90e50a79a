// The kernels on a GPU, against the same arithmetic on the host, which
// tests/kernels/cuda/threads_test.cc ties to the CPU's kernels. It needs no library but CUDA's.

#include <cmath>
#include <functional>

#include "device.h"
#include "kernels/cuda/step.h"
#include "on_host.h"

namespace mezzo::kernels::cuda {
namespace {

double scan_on_gpu(cudaStream_t stream, std::span<const ScaledGradient> gradients) {
  const auto memory = allocate<double>(scan_memory(gradients));
  cuda::scan_gradients(gradients, memory.get(), stream);
  double sum = 0;
  copy(&sum, memory.get(), sizeof sum, stream);
  return sum;
}

SelfTest::Outcome run_on_gpu(const SelfTest& self_test, cudaStream_t stream) {
  SelfTest::Outcome outcome = {.memory = self_test.memory()};
  const size_t bytes = outcome.memory.size();
  const auto memory = allocate<std::byte>(bytes);
  copy(memory.get(), outcome.memory.data(), bytes, stream);
  outcome.sum_of_squares =
      self_test.run_in(memory.get(), {.scan = std::bind_front(&scan_on_gpu, stream),
                                      .run = [=](const Jobs& jobs) { launch(jobs, stream); }});
  copy(outcome.memory.data(), memory.get(), bytes, stream);
  return outcome;
}

// Of more blocks than one block has threads.
constexpr size_t kLong = (300 * kBlockSize<ScaledGradient>)+3;

double scan_ending_in(float others, float last, cudaStream_t stream) {
  std::vector<float> values(kLong, others);
  values.back() = last;
  const auto memory = allocate<float>(kLong);
  copy(memory.get(), values.data(), kLong * sizeof(float), stream);
  const ScaledGradient gradient = {.values = {.data = memory.get(), .size = kLong}};
  return scan_on_gpu(stream, std::span(&gradient, 1));
}

bool passes_all() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  bool all = true;
  const auto check = [&](const char* claim, bool holds) {
    std::printf("%s  %s\n", holds ? "ok    " : "FAILED", claim);
    all = all && holds;
  };
  const SelfTest self_test(kSizes);
  const SelfTest::Outcome outcome = run_on_gpu(self_test, stream);
  check("every kind of job gives the host's bits",
        outcome.agrees_with(self_test.run_on_host(kernels_on_host())));
  check("the scan gives the same sum twice",
        run_on_gpu(self_test, stream).sum_of_squares == outcome.sum_of_squares);
  check("the scan of nothing is 0", scan_on_gpu(stream, {}) == 0);
  check("the scan counts each element once", scan_ending_in(1, 1, stream) == kLong);
  check("the scan finds infinity", std::isinf(scan_ending_in(1, -INFINITY, stream)));
  check("the scan finds NaN", std::isnan(scan_ending_in(1, NAN, stream)));
  check("huge gradients are no overflow",
        scan_ending_in(0x1p127F, 0x1p127F, stream) == 0x1p254 * kLong);
  require(cudaStreamDestroy(stream));
  return all;
}

}  // namespace
}  // namespace mezzo::kernels::cuda

int main() try {
  namespace cuda = mezzo::kernels::cuda;
  return !cuda::find_gpu() || cuda::passes_all() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
