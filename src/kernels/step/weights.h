#pragma once

// Weights and their fp32 masters.
//
// Note [The master of a bf16 weight]
// bf16 is the top half of a float32, so the weight and a signed 16-bit remainder are the master:
// its bit pattern is (weight << 16) + remainder. For the remainder to fit, the weight is rounded
// with ties away from zero. A remainder that would step below zero or past infinity is ignored.
// Any finite weight then gives a finite master within half a step of it, so a weight that was
// written from outside wins over a stale remainder without anyone having to notice the write.
//
// An fp16 weight has a whole fp32 master, which counts only where it still rounds to the weight.

#include <cstdint>

#include "kernels/spans.h"

namespace mezzo::kernels {

struct Weights {
  Span visible;
  // int16 remainders for bf16, floats for fp16. Without it, 16-bit weights are rounded at random.
  void* master = nullptr;
};

// Random rounding is a function of the key and the element's index, and of nothing else.
constexpr std::uint32_t noise_key(std::uint64_t step, std::uint64_t tensor) {
  std::uint64_t x = (step * 0x9E37'79B9'7F4A'7C15) + (tensor * 0xD1B5'4A32'D192'ED03) + 1;
  x = (x ^ (x >> 30)) * 0xBF58'476D'1CE4'E5B9;
  x = (x ^ (x >> 27)) * 0x94D0'49BB'1331'11EB;
  return static_cast<std::uint32_t>(x >> 32);
}

// Between weights with their master, and the fp32 values that they stand for.
struct MasterCopy {
  enum Direction : std::uint8_t { read, write };

  Weights weights;
  float* values = nullptr;  // A read may put them in an fp16 weight's own master.
  Direction direction = read;
  std::uint32_t noise_key = 0;  // For a write to weights that have no master.
};

void copy_master(const MasterCopy& job, const Threads& threads);

}  // namespace mezzo::kernels
