#pragma once

// Note [One team for a whole run]
// Waking the runtime's threads costs more than many a layer takes. So they are asked once in a run,
// and each that comes walks through all the launches. It starts on a share of each launch's tasks
// that is its own, which keeps its part of an image in its cache, and then helps with the others'.
// Nobody waits for a thread to come, only for a task that one has begun.

#include <atomic>
#include <cstddef>
#include <exception>
#include <span>
#include <vector>

#include "provider/program/plan.h"

namespace mezzo::provider {

class Team {
 public:
  // `shares` is how many threads are likely to come.
  Team(std::span<const Launch* const> sequence, std::size_t shares);

  // For any number of threads, at once or one after the other.
  void work() noexcept;

  // Once they have all returned: throws what a task threw, or says how many came in time to help.
  [[nodiscard]] std::size_t finish() const;

 private:
  // The launch's number in the high half, and how many of the share's tasks are taken in the low.
  struct alignas(64) Counter {
    std::atomic<std::uint64_t> value = 0;
  };

  std::size_t take_tasks(std::size_t number, std::size_t share);
  void run(const Launch& launch, std::size_t task) noexcept;
  void wait_for(std::size_t tasks) const;

  std::span<const Launch* const> sequence_;
  std::vector<Counter> shares_;
  Counter done_;
  std::atomic<std::size_t> workers_ = 0;
  std::atomic<bool> is_over_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

}  // namespace mezzo::provider
