#include "core/loss_scaler.h"

#include <algorithm>
#include <format>
#include <string_view>
#include <utility>

#include "mezzo/error.h"

namespace mezzo {
namespace {

// A new run skips up to 16 steps on its way down to 1, and a few more if its gradients are large.
constexpr std::int64_t kLowSkipsToWarn = 10;

// The scale and its inverse are both used as float32.
bool is_scale(double scale) { return scale >= 0x1p-126 && scale <= 0x1p126; }

template <class Number>
void require(bool holds, std::string_view name, Number value, std::string_view expected) {
  if (!holds) throw InputError(std::format("{} must be {}, but got {}", name, expected, value));
}

}  // namespace

void validate(const LossScale& s) {
  constexpr std::string_view kScale = "a positive number within float32's range";
  require(is_scale(s.init_scale), "the loss scale", s.init_scale, kScale);
  require(is_scale(s.min_scale), "min_scale", s.min_scale, kScale);
  require(is_scale(s.max_scale), "max_scale", s.max_scale, kScale);
  require(s.min_scale <= s.init_scale && s.init_scale <= s.max_scale, "init_scale", s.init_scale,
          std::format("between min_scale ({}) and max_scale ({})", s.min_scale, s.max_scale));
  require(s.growth_factor >= 1, "growth_factor", s.growth_factor, "1 or more");
  require(s.backoff_factor > 0 && s.backoff_factor < 1, "backoff_factor", s.backoff_factor,
          "between 0 and 1");
  require(s.growth_interval >= 1, "growth_interval", s.growth_interval, "1 or more");
  require(s.patience >= 1, "patience", s.patience, "1 or more");
}

void validate(const LossScaler::State& state) {
  if (is_scale(state.scale) && state.clean_steps >= 0 && state.skips_at_floor >= 0 &&
      state.skipped_steps >= 0) {
    return;
  }
  throw InputError(std::format(
      "the checkpoint's loss scaler is damaged (its scale is {}); load an earlier checkpoint",
      state.scale));
}

LossScaler::LossScaler(const LossScale& settings)
    : settings_(settings),
      state_{.scale = settings.init_scale,
             .scales = settings.min_scale != 1 || settings.max_scale != 1} {
  validate(settings);
}

void LossScaler::update(bool overflowed) {
  state_.skipped = overflowed;
  if (overflowed) {
    ++state_.skipped_steps;
    state_.clean_steps = 0;
    if (state_.scale <= settings_.min_scale) ++state_.skips_at_floor;
    if (state_.scale <= std::max(settings_.min_scale, 1.0)) ++low_skips_;
    state_.scale = std::max(state_.scale * settings_.backoff_factor, settings_.min_scale);
    return;
  }
  state_.skips_at_floor = 0;
  low_skips_ = 0;
  warned_ = false;
  if (++state_.clean_steps < settings_.growth_interval) return;
  state_.clean_steps = 0;
  state_.scale = std::min(state_.scale * settings_.growth_factor, settings_.max_scale);
}

bool LossScaler::is_stuck() const {
  return low_skips_ >= kLowSkipsToWarn || state_.skips_at_floor >= settings_.patience;
}

std::optional<std::string> LossScaler::check_progress(std::string_view overflowed) {
  if (!is_stuck()) return std::nullopt;
  const std::string advice = std::format(
      "In the last one they were not finite in {}. {}To find the op at fault and a policy that "
      "cures it, or to learn that fp32 fails too, print mezzo.diagnose(model, loss_fn, dtype=...) "
      "for such a batch",
      overflowed, state_.scale > 1 ? "First try a dynamic scale with its default floor. " : "");
  if (state_.skips_at_floor < settings_.patience) {
    if (std::exchange(warned_, true)) return std::nullopt;
    return std::format(
        "mezzo has skipped {} or more steps in a row for gradients that were NaN or infinite, and "
        "the loss scale is {}. {}",
        low_skips_, state_.scale, advice);
  }
  throw TrainingError(std::format(
      "the gradients were NaN or infinite in {} steps in a row at the lowest loss scale allowed "
      "({}), so loss scaling cannot cure this. Those steps were skipped and the weights are "
      "intact. {}",
      state_.skips_at_floor, state_.scale, advice));
}

void LossScaler::restore(const State& state) {
  validate(state);
  const bool scales = state_.scales;
  state_ = state;
  low_skips_ = 0;
  warned_ = false;
  state_.scales = scales;
  state_.scale = state.scales ? std::clamp(state.scale, settings_.min_scale, settings_.max_scale)
                              : settings_.init_scale;
}

}  // namespace mezzo
