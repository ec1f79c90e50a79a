#include "kernels/instructions.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <string>

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/gemm/tile_kernels.h"
#endif

namespace mezzo::kernels {
namespace {

using enum Bf16Instructions;

Bf16Instructions allowed_by_environment() {
  const char* given = std::getenv("ONEDNN_MAX_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  std::string name = given == nullptr ? "" : given;
  for (char& c : name) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  if (name.starts_with("SSE") || name == "AVX" || name.starts_with("AVX2") ||
      name == "AVX512_CORE" || name == "AVX512_CORE_VNNI") {
    return none;
  }
  return name.starts_with("AVX") && name.find("AMX") == std::string::npos ? avx512 : amx;
}

Bf16Instructions detect() {
  [[maybe_unused]] const Bf16Instructions allowed = allowed_by_environment();
#ifdef __x86_64__
  if (allowed == none || !__builtin_cpu_supports("avx512bf16")) return none;
  // Linux gives a process room for the tiles only when it asks.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  const bool has_tiles = allowed == amx && __builtin_cpu_supports("amx-bf16") &&
                         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return has_tiles && amx_multiplies_rightly() ? amx : avx512;
#else
  return none;
#endif
}

std::atomic<Bf16Instructions> limit = amx;

}  // namespace

Bf16Instructions bf16_instructions() {
  static const Bf16Instructions best = detect();
  return std::min(best, limit.load(std::memory_order_relaxed));
}

void limit_bf16_instructions(Bf16Instructions most) { limit = most; }

}  // namespace mezzo::kernels
