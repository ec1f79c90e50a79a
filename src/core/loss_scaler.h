#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "mezzo/loss_scale.h"

namespace mezzo {

// Throws InputError, naming the setting that is out of range.
void validate(const LossScale& settings);

// Moves the loss scale from step to step. Training without a scale is LossScale::fixed(1).
class LossScaler {
 public:
  struct State {
    double scale = 1;
    std::int64_t clean_steps = 0;     // In a row, since the scale last changed.
    std::int64_t skips_at_floor = 0;  // In a row.
    std::int64_t skipped_steps = 0;   // In all.
    bool skipped = false;             // The last step.
    bool scales = false;              // False if the scale is always 1.
  };

  explicit LossScaler(const LossScale& settings);

  void update(bool overflowed);

  // Whether steps are being skipped that a search for the right scale does not explain.
  [[nodiscard]] bool is_stuck() const;

  // Throws TrainingError once the scale has sat on its floor for `patience` skipped steps. Before
  // that, it returns a warning once in each run of skipped steps. Both name what `overflowed`.
  [[nodiscard]] std::optional<std::string> check_progress(std::string_view overflowed);

  // Continues from `state`, with its scale brought within these settings' limits. The state of
  // a run without scaling says nothing about the scale, which then starts afresh.
  void restore(const State& state);

  [[nodiscard]] const State& state() const { return state_; }
  [[nodiscard]] double scale() const { return state_.scale; }
  [[nodiscard]] bool scales() const { return state_.scales; }

 private:
  LossScale settings_;
  State state_;
  std::int64_t low_skips_ = 0;  // In a row, at a scale of 1 or less, or at the floor.
  bool warned_ = false;
};

// Throws InputError if no scaler could have been in this state.
void validate(const LossScaler::State& state);

}  // namespace mezzo
