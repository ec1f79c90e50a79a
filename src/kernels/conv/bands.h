#pragma once

// Note [Bands]
// A band is a few rows of a convolution's output, of one image or of several small ones. Its pixels
// are numbered by row, then by image, then by column. The input under a band is copied once for
// each tap across, shifted and padded. What one tap sees of one channel at all the band's pixels is
// then a single run of memory, for any stride: the taps down only start at different rows of a
// copy.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/conv/images.h"

namespace mezzo::kernels {

// Along one axis, output `i` reads the input at `i * step + offset` for each offset, and is written
// to `first + i * gap`.
struct Walk {
  std::size_t outputs = 0;
  std::size_t step = 1;
  std::vector<std::ptrdiff_t> offsets = {0};
  std::size_t first = 0;
  std::size_t gap = 1;
};

struct Band {
  std::size_t image;
  std::size_t images;
  std::size_t row;
  std::size_t rows;
  std::size_t pixels;
};

// All images are in bf16, with their channels first.
class Bands {
 public:
  Bands(Walk down, Walk across, std::size_t images);

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] Band operator[](std::size_t index) const;
  [[nodiscard]] std::size_t most_pixels() const { return images_ * rows_ * across_.outputs; }
  [[nodiscard]] std::size_t taps() const { return down_.offsets.size() * across_.offsets.size(); }

  // The elements that `unfold` needs.
  [[nodiscard]] std::size_t room(std::size_t channels) const;

  // Copies some channels under the band, and writes where in `to` the run of each channel and tap
  // starts. A panel's width may be read past the end of a run, of which the first element is finite
  // if the input is.
  void unfold(const Images& input, const Band& band, std::size_t channel, std::size_t channels,
              std::uint16_t* to, std::size_t* starts) const;

  // Starts to fetch the memory that `write` would have to wait for.
  void fetch(const Band& band, std::size_t channel, const WrittenImages& output) const;

  // Rounds one channel's sums at the band's pixels to their places.
  void write(const float* sums, float bias, const Band& band, std::size_t channel,
             const WrittenImages& output) const;

 private:
  // The taps down that lie a whole number of steps apart share the copies of their rows.
  struct Phase {
    std::ptrdiff_t offset;
    std::size_t more_rows;
  };
  struct Tap {
    std::size_t phase;
    std::size_t row;
  };

  Walk down_;
  Walk across_;
  std::size_t all_images_;
  std::size_t images_;  // In a band, as are the rows.
  std::size_t rows_;
  std::vector<Phase> phases_;
  std::vector<Tap> taps_down_;
};

}  // namespace mezzo::kernels
