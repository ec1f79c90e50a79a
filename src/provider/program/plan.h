#pragma once

// Note [Plans]
// For each new set of input shapes, a region's ops are called once on tensors that have no numbers
// yet. They work out shapes, strides and tiles, and record launches of kernels. That record is a
// plan. A run gives each of its slots an address and plays the launches, and allocates nothing.

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "provider/program/tensor.h"

namespace mezzo::provider {

// The memory of some tensors, which lies somewhere else in each run.
struct Slot {
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::size_t first = 0;  // The launches that may use it are those from `first` to before `last`.
  std::size_t last = 0;
  std::optional<std::size_t> offset;  // In the workspace; none if it lies elsewhere.
};

// Its tasks run in any order and on any threads, after those of the launch before it.
struct Launch {
  std::size_t tasks = 0;
  std::function<void(std::size_t)> run;
};

struct Port {
  Slot* slot = nullptr;
  Shape shape;
  std::optional<std::vector<std::byte>> contents;  // Of an input whose numbers the plan depends on.
};

// One run at a time may use it.
struct Plan {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::deque<Slot> slots;
  std::deque<Launch> launches;
  std::vector<const Launch*> sequence;  // A loop repeats launches.
  std::vector<std::shared_ptr<Buffer>> known;
  std::size_t known_size = 0;
  std::size_t workspace_size = 0;
};

// Sets the offsets, so that slots which are never in use at once share memory.
void lay_out(Plan& plan);

}  // namespace mezzo::provider
