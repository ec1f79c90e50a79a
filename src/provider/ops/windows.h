#pragma once

// Where the windows of a convolution or a pool lie, in any number of dimensions.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/conv/sliding.h"
#include "provider/contract.h"
#include "provider/program/planner.h"

namespace mezzo::provider {

// A node's attributes. An empty list stands for its default.
struct Sliding {
  explicit Sliding(const Attributes& attributes);

  // Throws InputError unless they suit an input of that shape.
  void check(const Shape& input) const;

  std::vector<std::int64_t> kernel;
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> dilations;
  std::vector<std::int64_t> pads;
  std::string auto_pad;
  bool ceil_mode = false;
  bool is_pool = false;
};

struct Slide {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;
  std::int64_t after = 0;

  [[nodiscard]] std::int64_t reach() const { return ((taps - 1) * dilation) + 1; }
};

// Along one of the spatial axes, with no output yet.
Slide slide_of(const Sliding& sliding, const Shape& input, std::size_t axis);

// One for each axis of `input` after the first two. Throws InputError.
std::vector<Slide> slides_of(const Sliding& sliding, const Shape& input);

// The channels of each window of an image, folded apart. `weights` is in fp32, and has the
// window's axes and then the channels.
Tensor folded_windows(Planner& planner, Tensor image, const std::vector<Slide>& slides,
                      kernels::Folding folding, const Tensor& weights = {});

Shape result_shape(std::size_t batch, std::size_t channels, const std::vector<Slide>& slides);

}  // namespace mezzo::provider
