#pragma once

// Convolutions and pools. They work with the channels last, and leave their results so.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "provider/ops/product.h"
#include "provider/ops/windows.h"

namespace mezzo::provider {

// A convolution's weights, arranged for it.
struct Filters {
  // Throws InputError if the groups do not divide them.
  Filters(const Host& host, const Tensor& weights, std::int64_t groups);

  Shape shape;
  std::size_t groups;
  std::optional<Packed> packed;  // For each group, as [taps and input channels, output channels].
  Tensor by_tap;                 // Or with one filter for each channel, as fp32 [taps, channels].
};

// The source refers to `host`.
Source convolve(const Host& host, const Tensor& input, const Filters& filters, Sliding sliding);

enum class Pooling : std::uint8_t { largest, average, average_with_padding };

// Without a kernel, over each whole image.
Source pool(const Host& host, const Tensor& input, Pooling pooling, Sliding sliding);

}  // namespace mezzo::provider
