#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/spans.h"

namespace mezzo::kernels {

// How a filter moves along one axis.
struct Slide {
  std::size_t taps = 1;
  std::size_t stride = 1;
  std::size_t padding = 0;
  std::size_t dilation = 1;

  [[nodiscard]] std::ptrdiff_t offset(std::size_t tap) const {
    return static_cast<std::ptrdiff_t>((tap * dilation) - padding);
  }
};

// Output `i` reads the input at `offset + i * step`. Those from `begin` on, `count` of them, find
// that inside the input, and the first finds it at `source`.
struct Reach {
  Reach(std::ptrdiff_t offset, std::size_t step, std::size_t inputs, std::size_t outputs)
      : step(step), outputs(outputs) {
    const auto first_at = [&](std::size_t input) {
      const auto distance =
          std::max<std::ptrdiff_t>(static_cast<std::ptrdiff_t>(input) - offset, 0);
      return std::min(outputs, divide_up(static_cast<std::size_t>(distance), step));
    };
    begin = first_at(0);
    count = first_at(inputs) - begin;
    source = count == 0 ? 0 : (begin * step) + static_cast<std::size_t>(offset);
  }

  std::size_t step;
  std::size_t outputs;
  std::size_t begin;
  std::size_t count;
  std::size_t source;
};

struct Filters {
  Slide down;
  Slide across;
  ConstSpan weights;  // Dense, as [output channel][input channel of its group][down][across].

  [[nodiscard]] std::size_t taps() const { return down.taps * across.taps; }
};

}  // namespace mezzo::kernels
