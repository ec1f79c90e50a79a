#pragma once

// Runs a program on any shapes, from any number of threads, and keeps its latest plans.

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "provider/program/program.h"

namespace mezzo::provider {

// What a run borrows from the runtime.
struct Host {
  std::span<const Input> inputs;
  std::function<void*(std::size_t index, const Shape& shape)> output;
  // Calls `work` on each of the session's threads that is free, and returns when all calls have.
  std::function<void(const std::function<void()>& work)> on_threads;
};

class Runner {
 public:
  Runner(Program program, std::shared_ptr<Workspaces> workspaces)
      : program_(std::move(program)), workspaces_(std::move(workspaces)) {}

  [[nodiscard]] std::size_t inputs() const { return program_.inputs.size(); }

  void run(const Host& host);

 private:
  using Plans = std::list<std::unique_ptr<Plan>>;

  Plans take_plan(std::span<const Input> inputs);
  void give_back(Plans plan);
  void play(const Plan& plan, const Host& host);

  Program program_;
  std::shared_ptr<Workspaces> workspaces_;
  std::mutex mutex_;
  Plans plans_;                           // Those that no run is using, the latest first.
  std::atomic<std::size_t> threads_ = 2;  // The most that have come to a run.
};

}  // namespace mezzo::provider
