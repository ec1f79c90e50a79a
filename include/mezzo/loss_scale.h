#pragma once

#include <cstdint>

namespace mezzo {

// The loss scaler's settings. The defaults give a dynamic scale.
struct LossScale {
  double init_scale = 0x1p16;
  // The scale is multiplied by this after `growth_interval` clean steps in a row,
  double growth_factor = 2;
  // and by this after a step that overflows.
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
  double min_scale = 0x1p-14;
  double max_scale = 0x1p24;
  // This many skipped steps in a row at `min_scale` are an error: scaling is not the cure.
  std::int64_t patience = 100;

  // A scale that never changes.
  static constexpr LossScale fixed(double scale) {
    return {.init_scale = scale, .min_scale = scale, .max_scale = scale};
  }

  bool operator==(const LossScale&) const = default;
};

}  // namespace mezzo
