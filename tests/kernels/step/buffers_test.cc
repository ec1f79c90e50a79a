#include "kernels/step/buffers.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <vector>

#include "../targets.h"
#include "kernels/step/jobs.h"

namespace mezzo::kernels {
namespace {

constexpr std::uint64_t kFloatExponent = 0x7f800000;

template <class Job>
void run_one(const Job& job) {
  run(Jobs(std::span(&job, 1)), real_threads(2));
}

template <class Word>
BufferAndCopy pair_of(std::vector<Word>& buffer, std::vector<Word>& copy) {
  return {.buffer = buffer.data(), .copy = copy.data(), .size = copy.size(), .width = sizeof(Word)};
}

template <class Word>
void expect_a_whole_copy() {
  std::vector<Word> buffer(kChunkSize + 3, static_cast<Word>(-2));
  std::vector<Word> copy(buffer.size());
  run_one(Backup{pair_of(buffer, copy)});
  EXPECT_EQ(copy, buffer);
}

TEST(Buffers, ABackupCopiesElementsOfAnyWidth) {
  expect_a_whole_copy<std::uint16_t>();
  expect_a_whole_copy<std::uint32_t>();
  expect_a_whole_copy<std::uint64_t>();
}

TEST(Buffers, OnlyTheFirstPassIsBackedUpAndWithoutOneNothingIsPutBack) {
  std::vector<float> buffer = {1};
  std::vector<float> copy = {0};
  std::int32_t passes = 0;
  BufferAndCopy pair = pair_of(buffer, copy);
  pair.passes = &passes;
  run_one(Rollback{.pair = pair, .statistic = true, .skipped = true});
  run_one(Backup{pair});
  passes = 1;
  buffer[0] = 2;
  run_one(Backup{pair});
  EXPECT_EQ(copy[0], 1);
}

TEST(Buffers, WhatIsPutBackDependsOnTheKindTheCheckAndTheValues) {
  struct Case {
    bool statistic;
    bool skipped;
    float now;
    float before;
    bool put_back;
  };
  constexpr auto kCases = std::to_array<Case>({
      {.statistic = true, .skipped = true, .now = 2, .before = 1, .put_back = true},
      {.statistic = true, .skipped = false, .now = 2, .before = 1, .put_back = false},
      {.statistic = true, .skipped = false, .now = NAN, .before = 1, .put_back = true},
      {.statistic = true, .skipped = false, .now = NAN, .before = INFINITY, .put_back = false},
      {.statistic = false, .skipped = true, .now = 2, .before = 1, .put_back = false},
      {.statistic = true, .skipped = false, .now = -INFINITY, .before = 1, .put_back = true},
      {.statistic = false, .skipped = true, .now = INFINITY, .before = 1, .put_back = true},
      {.statistic = false, .skipped = true, .now = -INFINITY, .before = 1, .put_back = false},
      {.statistic = false, .skipped = true, .now = NAN, .before = INFINITY, .put_back = false},
      {.statistic = false, .skipped = false, .now = NAN, .before = 1, .put_back = false},
  });
  for (const auto& [statistic, skipped, now, before, put_back] : kCases) {
    const float clip = skipped ? NAN : 1;
    for (const bool on_device : {false, true}) {
      std::vector<float> buffer = {5, now};
      std::vector<float> copy = {7, before};
      run_one(Rollback{.pair = pair_of(buffer, copy),
                       .exponent = kFloatExponent,
                       .statistic = statistic,
                       .skipped = skipped && !on_device,
                       .clip = on_device ? &clip : nullptr});
      EXPECT_EQ(buffer[0], put_back ? 7 : 5) << statistic << skipped << " " << now << " " << before;
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels
