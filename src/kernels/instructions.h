#pragma once

// Which of the CPU's bf16 instructions the kernels use. Highway picks the width of their vectors.

#include <cstdint>

namespace mezzo::kernels {

// Each includes the one before it.
enum class Bf16Instructions : std::uint8_t { none, avx512, amx };

// The best that the CPU has and the system allows. ONEDNN_MAX_CPU_ISA limits them, as it limits
// PyTorch's and OpenVINO's.
Bf16Instructions bf16_instructions();

// For tests. It never raises them above what the CPU has.
void limit_bf16_instructions(Bf16Instructions most);

}  // namespace mezzo::kernels
