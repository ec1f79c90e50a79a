#pragma once

#include <cstddef>

#include "mezzo/dtype.h"

namespace mezzo::kernels {

// A dense batch of images, channel after channel or with the channels last.
template <class Pointer>
struct DenseImages {
  Pointer data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::size_t count = 0;
  std::size_t channels = 0;
  std::size_t height = 0;
  std::size_t width = 0;
  bool channels_last = false;

  [[nodiscard]] std::size_t pixels() const { return height * width; }
  [[nodiscard]] std::size_t offset(std::size_t image, std::size_t channel,
                                   std::size_t pixel) const {
    return channels_last ? (((image * pixels()) + pixel) * channels) + channel
                         : (((image * channels) + channel) * pixels()) + pixel;
  }
};

using Images = DenseImages<const void*>;
using WrittenImages = DenseImages<void*>;

}  // namespace mezzo::kernels
