#include "provider/program/runner.h"

#include <algorithm>
#include <cstring>

#include "provider/program/team.h"

namespace mezzo::provider {
namespace {

bool suits(const Port& port, const Input& input) {
  const auto same = [](std::size_t a, std::int64_t b) { return std::cmp_equal(a, b); };
  return std::ranges::equal(port.shape, input.shape, same) &&
         (!port.contents ||
          std::memcmp(port.contents->data(), input.data, port.contents->size()) == 0);
}

// Asking for threads takes about as long as a task.
bool repays_threads(const Plan& plan) {
  std::size_t spare = 0;
  return std::ranges::any_of(
      plan.sequence, [&](const Launch* launch) { return (spare += launch->tasks - 1) >= 4; });
}

}  // namespace

void Runner::run(const Host& host) {
  Plans taken = take_plan(host.inputs);
  Plan& plan = *taken.front();
  Workspaces::Block workspace = workspaces_->take(plan.workspace_size);
  for (Slot& slot : plan.slots) {
    if (slot.offset) slot.data = workspace.bytes.get() + *slot.offset;
  }
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) {
    if (Slot* slot = plan.inputs[i].slot)
      slot->data = static_cast<std::byte*>(const_cast<void*>(host.inputs[i].data));
  }
  for (std::size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i].slot->data = static_cast<std::byte*>(host.output(i, plan.outputs[i].shape));
  }
  play(plan, host);
  workspaces_->give_back(std::move(workspace));
  give_back(std::move(taken));
}

Runner::Plans Runner::take_plan(std::span<const Input> inputs) {
  Plans taken;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        plans_, [&](const auto& plan) { return std::ranges::equal(plan->inputs, inputs, suits); });
    if (found != plans_.end()) taken.splice(taken.end(), plans_, found);
  }
  if (taken.empty()) taken.push_back(make_plan(program_, inputs));
  return taken;
}

void Runner::give_back(Plans plan) {
  constexpr std::size_t kMostPlans = 8;
  constexpr std::size_t kMostKnownBytes = std::size_t{16} << 20;
  const std::scoped_lock lock(mutex_);
  plans_.splice(plans_.begin(), plan);
  std::size_t count = 0;
  std::size_t bytes = 0;
  const auto excess = std::find_if(std::next(plans_.begin()), plans_.end(), [&](const auto& older) {
    return ++count == kMostPlans || (bytes += older->known_size) > kMostKnownBytes;
  });
  plan.splice(plan.begin(), plans_, excess, plans_.end());
}

void Runner::play(const Plan& plan, const Host& host) {
  if (!repays_threads(plan)) {
    for (const Launch* launch : plan.sequence) {
      for (std::size_t task = 0; task < launch->tasks; ++task) launch->run(task);
    }
    return;
  }
  Team team(plan.sequence, threads_);
  host.on_threads([&] { team.work(); });
  if (const std::size_t came = team.finish(); came > threads_) threads_ = came;
}

}  // namespace mezzo::provider
