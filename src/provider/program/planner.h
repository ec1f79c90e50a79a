#pragma once

// Records a plan. See Note [Plans].

#include <array>
#include <span>
#include <utility>

#include "provider/program/memory.h"
#include "provider/program/plan.h"

namespace mezzo::provider {

struct Fusion;

// What tensors that are views of each other share. Exactly one of `data`, `slot` and `fusion` says
// where its numbers are. Its slot is free for others once the last tensor lets go of it, so an op
// must hold a tensor until it has recorded the launches that use it.
struct Buffer {
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (slot != nullptr) slot->last = plan->sequence.size();
  }

  std::size_t size = 0;

  std::byte* data = nullptr;  // If they are known while planning.
  Bytes owner;
  alignas(8) std::array<std::byte, 48> few;
  bool is_constant = false;  // It outlives every plan.

  Slot* slot = nullptr;
  const Plan* plan = nullptr;
  Port* input = nullptr;

  std::shared_ptr<Fusion> fusion;  // If they are not computed yet.
  std::size_t term = 0;
  std::shared_ptr<Buffer> uncast;  // The input in fp32 that it is a cast of.
};

// Of a tensor's first element, in whichever run is under way.
struct Address {
  std::byte* const* base = nullptr;
  std::size_t offset = 0;

  template <class T = std::byte>
  [[nodiscard]] T* get() const {
    return reinterpret_cast<T*>(*base + offset);
  }
};

class Planner {
 public:
  explicit Planner(Plan& plan) : plan_(plan) {}

  // While this is set, launches run as they are made, and so their results are known.
  bool at_once = false;

  // While this is set, packed weights go there.
  WeightMemory* weights = nullptr;

  Tensor input(Port& port, Element type, const void* data);
  Port output(const Tensor& whole);

  Tensor allocate(Element type, const Shape& shape, const Order& order);
  Tensor allocate_packed(const Shape& shape);
  void give_memory(Buffer& buffer);

  Address address(const Tensor& tensor);

  // The numbers now. If they are an input's, the plan holds only while it has the same.
  const std::byte* read(const Tensor& tensor);

  template <class Run>
  void launch(std::size_t tasks, Run&& run) {
    if (at_once) {
      for (std::size_t task = 0; task < tasks; ++task) run(task);
    } else if (tasks > 0) {
      plan_.sequence.push_back(&plan_.launches.emplace_back(tasks, std::forward<Run>(run)));
    }
  }

  // Runs what `body` launches once for each index of the sequences' first axis. It gets their
  // slices. Whatever else it reads must have been computed before.
  void scan(const Tensors& sequences, bool backward,
            const std::function<void(const Tensors&)>& body);

 private:
  Tensor in_new_slot(Tensor tensor);

  Plan& plan_;
};

// With memory of its own, for the caller to fill now.
Tensor known_tensor(Element type, const Shape& shape);

template <class T>
Tensor known_tensor(Element type, const Shape& shape, std::span<const T> values) {
  Tensor tensor = known_tensor(type, shape);
  std::copy(values.begin(), values.end(), reinterpret_cast<T*>(tensor.buffer->data));
  return tensor;
}

// A dense tensor in memory that somebody else keeps.
Tensor borrowed_tensor(Element type, const Shape& shape, const void* data);

inline bool is_known(const Tensor& tensor) { return tensor.buffer->data != nullptr; }

// Whether it has each element of its buffer once.
bool is_whole(const Tensor& tensor);

double number_at(const std::byte* data, Element type, std::size_t index);
std::int64_t integer_at(const std::byte* data, Element type, std::size_t index);

}  // namespace mezzo::provider
