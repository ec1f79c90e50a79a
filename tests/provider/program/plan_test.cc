#include "provider/program/plan.h"

#include <gtest/gtest.h>

#include <random>

namespace mezzo::provider {
namespace {

TEST(Plan, SlotsThatAreInUseAtOnceShareNoByte) {
  std::mt19937 random(8);
  Plan plan;
  for (std::size_t i = 0; i < 400; ++i) {
    plan.slots.push_back({.size = random() % 1000,
                          .first = i / 2,
                          .last = (i / 2) + 1 + (random() % 9),
                          .offset = 0});
  }
  lay_out(plan);
  for (const Slot& a : plan.slots) {
    const std::size_t start = a.offset.value_or(0);
    EXPECT_LE(start + a.size, plan.workspace_size);
    for (const Slot& b : plan.slots) {
      if (&a == &b || a.last <= b.first || b.last <= a.first) continue;
      ASSERT_TRUE(start + a.size <= b.offset || b.offset.value_or(0) + b.size <= start);
    }
  }
}

TEST(Plan, AChainNeedsRoomForTwoOfItsTensors) {
  Plan plan;
  for (std::size_t i = 0; i < 50; ++i)
    plan.slots.push_back({.size = 640, .first = i, .last = i + 2, .offset = 0});
  lay_out(plan);
  EXPECT_EQ(plan.workspace_size, 1280);
}

}  // namespace
}  // namespace mezzo::provider
