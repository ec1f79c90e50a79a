// The O2 bf16 AdamW step with its scan on a GPU, against a copy of as many bytes. Built as a
// library, it takes turns with the peer that cuda_step.py gives it.

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

#include "../../tests/kernels/cuda/device.h"
#include "kernels/cuda/step.h"

namespace mezzo::kernels::cuda {
namespace {

// As in optimizer_step.py.
constexpr std::size_t kBytesPerParameter = 28;
constexpr int kRounds = 60;

// The median seconds of each, from its call until the device is idle.
std::vector<double> take_turns(const std::vector<std::function<void()>>& runs) {
  std::vector<std::vector<double>> times(runs.size());
  for (int round = -3; round < kRounds; ++round) {
    for (std::size_t i = 0; i < runs.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      runs[i]();
      require(cudaDeviceSynchronize());
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      if (round >= 0) times[i].push_back(time.count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& all : times) {
    std::ranges::sort(all);
    medians.push_back(all[all.size() / 2]);
  }
  return medians;
}

void measure(std::size_t tensors, std::size_t size, void (*peer)()) {
  const std::size_t count = tensors * size;
  const auto halves = allocate<std::uint16_t>(3 * count);
  const auto floats = allocate<float>(2 * count);
  // About 0.01 throughout, since a root and a quotient of zero take a slower path.
  require(cudaMemset(halves.get(), 0x3C, 3 * count * sizeof(std::uint16_t)));
  std::vector<ScaledGradient> gradients;
  std::vector<Update> updates;
  for (std::size_t i = 0; i < count; i += size) {
    std::uint16_t* weights = halves.get() + i;
    gradients.push_back({.values = {.data = weights + count, .size = size, .dtype = Dtype::bf16}});
    updates.push_back(
        {.rule = Adam{.lr = 1e-3, .weight_decay = 0.01, .decoupled_weight_decay = true},
         .weights = {.visible = {.data = weights, .size = size, .dtype = Dtype::bf16},
                     .master = weights + (2 * count)},
         .gradient = gradients.back(),
         .moments = {floats.get() + i, floats.get() + count + i}});
  }
  const auto sums = allocate<double>(scan_memory(gradients));
  const std::size_t half = count * kBytesPerParameter / 2;
  const auto block = allocate<std::byte>(2 * half);
  std::vector<std::function<void()>> runs = {
      [&] {
        cuda::scan_gradients(gradients, sums.get(), nullptr);
        double sum = 0;
        copy(&sum, sums.get(), sizeof sum, nullptr);  // As training waits for it.
        launch(updates, nullptr);
        for (Update& update : updates) ++update.step;
      },
      [&] { copy(block.get() + half, block.get(), half, nullptr); }};
  if (peer != nullptr) runs.emplace_back(peer);
  const std::vector<double> times = take_turns(runs);
  const double gigabytes = 2e-9 * static_cast<double>(half);
  std::printf("%zu tensors of %zu parameters, medians of %d interleaved rounds\n", tensors, size,
              kRounds);
  std::printf("mezzo O2 bf16: %.2f ms, %.0f GB/s, %.0f%% of the %.0f GB/s of a copy\n",
              1e3 * times[0], gigabytes / times[0], 100 * times[1] / times[0],
              gigabytes / times[1]);
  if (peer == nullptr) return;
  std::printf("clip_grad_norm_ + AdamW(fused=True) + cast: %.2f ms, speed-up %.2fx\n",
              1e3 * times[2], times[2] / times[0]);
}

}  // namespace
}  // namespace mezzo::kernels::cuda

extern "C" int run_benchmark(std::size_t tensors, std::size_t size, void (*peer)()) try {
  if (mezzo::kernels::cuda::find_gpu()) mezzo::kernels::cuda::measure(tensors, size, peer);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

int main() { return run_benchmark(128, std::size_t{1} << 20, nullptr); }
