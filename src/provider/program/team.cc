#include "provider/program/team.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace mezzo::provider {

Team::Team(std::span<const Launch* const> sequence, std::size_t shares)
    : sequence_(sequence), shares_(shares) {}

void Team::work() noexcept {
  if (is_over_.load(std::memory_order_acquire)) return;
  const std::size_t own = workers_.fetch_add(1, std::memory_order_relaxed);
  std::size_t before = 0;
  std::size_t unreported = 0;
  for (std::size_t number = 0; number < sequence_.size(); before += sequence_[number++]->tasks) {
    const Launch& launch = *sequence_[number];
    // The first to come takes every lone task, so that a row of them passes nothing between cores.
    if (launch.tasks == 1 && own != 0) continue;
    if (launch.tasks > 1 && unreported > 0)
      done_.value.fetch_add(std::exchange(unreported, 0), std::memory_order_release);
    wait_for(before - unreported);
    if (launch.tasks == 1) {
      run(launch, 0);
      ++unreported;
      continue;
    }
    std::size_t taken = 0;
    for (std::size_t i = 0; i < shares_.size(); ++i)
      taken += take_tasks(number, (own + i) % shares_.size());
    if (taken > 0) done_.value.fetch_add(taken, std::memory_order_release);
  }
  is_over_.store(true, std::memory_order_release);
}

std::size_t Team::take_tasks(std::size_t number, std::size_t share) {
  const Launch& launch = *sequence_[number];
  const std::size_t first = launch.tasks * share / shares_.size();
  const std::size_t count = (launch.tasks * (share + 1) / shares_.size()) - first;
  std::atomic<std::uint64_t>& counter = shares_[share].value;
  const std::uint64_t start = std::uint64_t{number} << 32;
  std::size_t taken = 0;
  for (std::uint64_t seen = counter.load(std::memory_order_relaxed);;) {
    const std::uint64_t next = std::max(seen, start);
    if (next - start >= count) return taken;
    if (!counter.compare_exchange_weak(seen, next + 1, std::memory_order_relaxed)) continue;
    run(launch, first + (next - start));
    seen = next + 1;
    ++taken;
  }
}

void Team::run(const Launch& launch, std::size_t task) noexcept {
  if (has_failed_.load(std::memory_order_relaxed)) return;
  try {
    launch.run(task);
  } catch (...) {
    if (!has_failed_.exchange(true)) error_ = std::current_exception();
  }
}

void Team::wait_for(std::size_t tasks) const {
  // After that long, the thread with the task may be waiting for this one's core.
  constexpr int kPatience = 2000;
  for (int spins = 0; done_.value.load(std::memory_order_acquire) < tasks;) {
    if (spins == kPatience) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

std::size_t Team::finish() const {
  if (error_) std::rethrow_exception(error_);
  return workers_.load(std::memory_order_relaxed);
}

}  // namespace mezzo::provider
