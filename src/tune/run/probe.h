#pragma once

// What a probe does with the tensors that pass it. See Note [Emulation].

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/extent.h"
#include "mezzo/dtype.h"

namespace mezzo::onnx {

// Sums with random signs, which keep the distance between two tensors to about 2% without keeping
// the tensors. Infinities and NaNs count as zero.
class Sketch {
 public:
  void add(std::span<const float> values);

  // Relative to `reference`, if as many numbers went into both.
  [[nodiscard]] std::optional<double> distance_from(const Sketch& reference) const;

 private:
  std::vector<float> sums_;

  std::uint64_t count_ = 0;
};

struct Observation {
  std::int64_t visits = 0;
  std::string writer;               // The node's name, if a policy can give its op a class.
  std::vector<std::int64_t> shape;  // The largest.
  kernels::Extent extent;           // Before rounding.
  Sketch sketch;                    // After rounding.
};

// Writes `input`, rounded to `dtype`, to `output`.
void observe(std::span<const float> input, Dtype dtype, bool sketched, std::span<float> output,
             Observation& observation);

// Whether rounding turns a finite number into infinity.
bool overflows(const kernels::Extent& extent, Dtype dtype);

}  // namespace mezzo::onnx
