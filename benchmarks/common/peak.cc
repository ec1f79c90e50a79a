// Prints the GFLOP/s of all cores in a loop of bare multiplications: in bf16 where the CPU has
// AVX512-BF16, and otherwise in fp32. Compile it with -O2 -march=native.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kBytes = 64;
#else
constexpr int kBytes = 32;
#endif
using Vector [[gnu::vector_size(kBytes)]] = float;

constexpr int kChains = 12;
constexpr int kRounds = 5'000'000;

// Returns the operations that it did.
double spin() {
  std::array<Vector, kChains> sums = {};
  const Vector factor = Vector() + 1;
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#ifdef __AVX512BF16__
      asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor));
#else
      asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(factor));
#endif
    }
  }
#ifdef __AVX512BF16__
  return 1.0 * kRounds * kChains * kBytes;
#else
  return 0.5 * kRounds * kChains * kBytes;
#endif
}

}  // namespace

int main() {
  double best = 0;
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<double> operations(std::thread::hardware_concurrency());
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> threads;
      for (double& count : operations) threads.emplace_back([&count] { count = spin(); });
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best =
        std::max(best, operations[0] * static_cast<double>(operations.size()) / time.count() / 1e9);
  }
  std::printf("%.0f\n", best);
}
