#pragma once

// A convolution is a product whose rows are windows of a padded image with its channels last,
// unless each filter reads one channel.

#include <vector>

#include "provider/ops/windows.h"

namespace mezzo::provider {

struct Filtering {
  std::size_t groups;
  std::size_t channels;  // Of a group.
  std::int64_t last_taps;
  bool is_dilated;  // Along the last axis.

  [[nodiscard]] bool is_depthwise() const { return groups > 1 && channels == 1; }

  // A run must have an even length. It is a whole line of a window if that lies together.
  [[nodiscard]] std::size_t padding() const {
    const bool has_even_lines = groups == 1 && !is_dilated && last_taps % 2 == 0;
    return has_even_lines ? 0 : channels % 2;
  }
};

// From [sets, groups, filters, channels, ...] to a tensor whose first axis still has the sets.
Tensor pack_filters(Planner& planner, Tensor filters, const Filtering& filtering);

// An image as `filtered` reads it, for `channels` in the result.
Tensor prepared_image(Planner& planner, Tensor image, const std::vector<Slide>& slides,
                      const Filtering& filtering, std::size_t channels);

// One set of packed filters.
struct Filters {
  Filtering filtering;
  Tensor packed;
  std::size_t channels;  // Of the result.
  bool is_weight;
};

Tensor filtered(Planner& planner, const Tensor& image, const std::vector<Slide>& slides,
                const Filters& filters);

}  // namespace mezzo::provider
