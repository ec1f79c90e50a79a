#pragma once

#include <cstdint>
#include <span>

#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// Which places of an image each result of a convolution or a pool reads. All shapes are those of
// the spatial axes, and places and taps are numbered in row-major order.
class Windows {
 public:
  Windows(const Node& node, std::span<const std::int64_t> input,
          std::span<const std::int64_t> output, std::span<const std::int64_t> kernel);

  // Writes the input's place for each tap of the window, or -1 where that is padding.
  void places_for(std::int64_t result, std::span<std::int64_t> places) const;

 private:
  struct Axis {
    std::int64_t input = 0;
    std::int64_t output = 0;
    std::int64_t kernel = 0;
    std::int64_t stride = 1;
    std::int64_t dilation = 1;
    std::int64_t pad = 0;  // At the start.
  };

  [[nodiscard]] std::int64_t place_on(const Axis& axis, std::int64_t result,
                                      std::int64_t tap) const;

  std::vector<Axis> axes_;  // The last first.
  bool transposed_;
};

}  // namespace mezzo::onnx
