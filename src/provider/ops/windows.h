#pragma once

// Where the windows of a convolution or a pool lie, in any number of dimensions.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "provider/program/tensor.h"

namespace mezzo::provider {

// A node's attributes. An empty list stands for its default.
struct Sliding {
  std::vector<std::int64_t> kernel;
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> dilations;
  std::vector<std::int64_t> pads;
  std::string auto_pad;
  bool ceil_mode = false;
};

struct Slide {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;
  std::int64_t after = 0;
};

// One for each axis of `input` after the first two. Throws InputError.
std::vector<Slide> slides_of(const Sliding& sliding, const Shape& input);

// Visits the pixels of the result in order, through all the images. A window is some lines of the
// input, along its last axis, and the same taps in each.
class Window {
 public:
  static constexpr std::int64_t kPadding = -1;

  Window(const std::vector<Slide>& slides, std::size_t pixel);
  void advance();

  // The pixel at which each line starts, or kPadding.
  [[nodiscard]] const std::vector<std::int64_t>& lines() const { return lines_; }

  // The taps of a line that are not padding, and the place of one in its line.
  [[nodiscard]] std::int64_t begin() const { return begin_; }
  [[nodiscard]] std::int64_t end() const { return end_; }
  [[nodiscard]] std::int64_t place(std::int64_t tap) const {
    return start_ + (tap * slides_.back().dilation);
  }

  // Its taps with those in the padding, which `ceil_mode` lets it overhang.
  [[nodiscard]] std::size_t padded_size() const;

 private:
  void find_lines();
  void find_taps();

  const std::vector<Slide>& slides_;
  std::int64_t image_ = 0;
  std::vector<std::int64_t> position_;
  std::vector<std::int64_t> lines_;
  std::int64_t start_ = 0;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
};

}  // namespace mezzo::provider
