#include "core/loss_scaler.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <limits>

#include "mezzo/error.h"

namespace mezzo {
namespace {

void repeat(LossScaler& scaler, int steps, bool overflowed) {
  for (int i = 0; i < steps; ++i) scaler.update(overflowed);
}

TEST(LossScaler, StartsAt65536AndDoublesAfter2000CleanSteps) {
  LossScaler scaler({});
  repeat(scaler, 1999, false);
  EXPECT_EQ(scaler.scale(), 65536);
  scaler.update(false);
  EXPECT_EQ(scaler.scale(), 131072);
}

TEST(LossScaler, HalvesOnOverflowAndCountsAfresh) {
  LossScaler scaler({});
  repeat(scaler, 1999, false);
  scaler.update(true);
  repeat(scaler, 1999, false);
  EXPECT_EQ(scaler.scale(), 32768);
  EXPECT_EQ(scaler.state().skipped_steps, 1);
}

TEST(LossScaler, StopsAtItsCap) {
  LossScaler scaler({});
  repeat(scaler, 2000 * 12, false);
  EXPECT_EQ(scaler.scale(), 16777216);
}

TEST(LossScaler, GivesUpOnlyAfterItsPatienceAtTheFloor) {
  LossScaler scaler({.init_scale = 4, .min_scale = 0.5, .patience = 3});
  repeat(scaler, 3 + 2, true);
  EXPECT_EQ(scaler.scale(), 0.5);
  EXPECT_FALSE(scaler.check_progress(""));
  scaler.update(true);
  EXPECT_THROW(std::ignore = scaler.check_progress(""), TrainingError);
  scaler.update(false);
  EXPECT_FALSE(scaler.check_progress(""));
}

TEST(LossScaler, WarnsOnceInEachRunOfSkipsThatTheSearchForAScaleDoesNotExplain) {
  LossScaler scaler({});
  repeat(scaler, 16 + 9, true);
  EXPECT_FALSE(scaler.check_progress("head.bias"));
  for (const int skips : {1, 10}) {
    repeat(scaler, skips, true);
    EXPECT_NE(scaler.check_progress("head.bias").value_or("").find("head.bias"), std::string::npos);
    scaler.update(true);
    EXPECT_FALSE(scaler.check_progress("head.bias"));
    scaler.update(false);
  }
}

TEST(LossScaler, AFixedScaleNeverMoves) {
  LossScaler scaler(LossScale::fixed(128));
  repeat(scaler, 5000, false);
  EXPECT_EQ(scaler.scale(), 128);
  scaler.update(true);
  EXPECT_EQ(scaler.scale(), 128);
}

TEST(LossScaler, RefusesSettingsOutOfRange) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  for (const LossScale& settings : std::vector<LossScale>{{.init_scale = 0},
                                                          {.init_scale = nan},
                                                          {.init_scale = 0x1p30},
                                                          {.growth_factor = 0.5},
                                                          {.backoff_factor = 1},
                                                          {.growth_interval = 0},
                                                          {.min_scale = 0},
                                                          {.patience = 0}}) {
    EXPECT_THROW(LossScaler{settings}, InputError);
  }
}

TEST(LossScaler, ResumedAtAnyStepItEndsLikeAnUnbrokenOne) {
  EXPECT_TRUE(rc::check([](const std::vector<bool>& before, const std::vector<bool>& after) {
    const LossScale settings = {
        .init_scale = 4, .growth_interval = 2, .min_scale = 1, .max_scale = 8};
    LossScaler unbroken(settings);
    for (const bool overflowed : before) unbroken.update(overflowed);
    LossScaler resumed(settings);
    resumed.restore(unbroken.state());
    for (const bool overflowed : after) {
      unbroken.update(overflowed);
      resumed.update(overflowed);
      RC_ASSERT(resumed.scale() == unbroken.scale());
      RC_ASSERT(resumed.scale() >= 1.0 && resumed.scale() <= 8.0);
    }
  }));
}

}  // namespace
}  // namespace mezzo
