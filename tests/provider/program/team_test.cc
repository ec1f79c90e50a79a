#include "provider/program/team.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <thread>

namespace mezzo::provider {
namespace {

void work_on_threads(Team& team, std::size_t count) {
  std::vector<std::jthread> threads(count);
  for (std::jthread& thread : threads) thread = std::jthread([&] { team.work(); });
}

// Each task adds one to all that the launch before it has written, in memory that no lock guards.
TEST(Team, EachTaskRunsOnceAndSeesAllOfTheLaunchBeforeIt) {
  std::mt19937 random(7);
  for (std::size_t trial = 0; trial < 24; ++trial) {
    std::vector<std::vector<std::uint64_t>> results = {{0}};
    std::deque<Launch> launches;
    std::vector<const Launch*> sequence;
    std::uint64_t expected = 0;
    for (std::size_t i = 1; i <= 200; ++i) {
      const std::size_t tasks =
          results.emplace_back(random() % 2 == 0 ? 1 : 1 + (random() % 9)).size();
      sequence.push_back(&launches.emplace_back(tasks, [&results, i](std::size_t task) {
        results[i][task] += std::reduce(results[i - 1].begin(), results[i - 1].end()) + 1;
      }));
      expected = tasks * (expected + 1);
    }
    Team team(sequence, 1 + (trial % 3));
    work_on_threads(team, 1 + (trial % 4));
    EXPECT_GE(team.finish(), 1);
    EXPECT_EQ(std::reduce(results.back().begin(), results.back().end()), expected);
  }
}

TEST(Team, AnErrorStopsLaterLaunchesAndReachesTheCaller) {
  bool has_gone_on = false;
  const Launch failing = {.tasks = 8, .run = [](std::size_t) { throw std::out_of_range("index"); }};
  const Launch later = {.tasks = 1, .run = [&](std::size_t) { has_gone_on = true; }};
  const std::array sequence = {&failing, &later};
  Team team(sequence, 2);
  work_on_threads(team, 3);
  EXPECT_THROW(std::ignore = team.finish(), std::out_of_range);
  EXPECT_FALSE(has_gone_on);
}

}  // namespace
}  // namespace mezzo::provider
