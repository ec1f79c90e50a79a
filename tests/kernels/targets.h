#pragma once

// A fixture that runs its tests once on each SIMD target that this CPU has.

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <functional>
#include <thread>
#include <vector>

#include "kernels/spans.h"

namespace mezzo::kernels {

class OnEveryTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a type.
#define MEZZO_ON_EVERY_TARGET(Suite)                                                            \
  using Suite = OnEveryTarget;                                                                  \
  INSTANTIATE_TEST_SUITE_P(Simd, Suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& info) { return hwy::TargetName(info.param); })
// NOLINTEND(bugprone-macro-parentheses)

inline Threads real_threads(size_t count) {
  return {.count = count, .run = [](size_t workers, const std::function<void()>& work) {
            std::vector<std::jthread> pool;
            pool.reserve(workers);
            for (size_t i = 0; i < workers; ++i) pool.emplace_back(work);
          }};
}

}  // namespace mezzo::kernels
