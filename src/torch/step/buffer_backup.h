#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "kernels/step/buffers.h"

namespace mezzo {

// Whether a buffer of that name is one of a norm's running statistics.
bool is_statistic(const std::string& name);

// A model's buffers as they were before the forward passes of the coming step, so that a step
// that is skipped leaves no trace in them.
class BufferBackup {
 public:
  struct Buffer {
    const void* module = nullptr;
    std::string name;
    at::Tensor tensor;
  };

  // To be called before and after a forward pass, which may replace a tensor. In each step it keeps
  // a copy of the first one that it sees under a name in a module.
  void snapshot(std::span<const Buffer> buffers);

  // Ends a step without waiting for the device. `kernels::Rollback` says what is put back. If
  // `clip` is defined, it tells whether the step was skipped, as in `kernels::Update`.
  void end_step(bool skipped, const at::Tensor& clip);

  // Puts nothing back at the coming step, as after a checkpoint was loaded.
  void clear();

  // For a buffer that has moved to another device or type. A copy that the coming step may need
  // goes along, and any other is freed.
  void follow(const Buffer& moved);

 private:
  struct Entry {
    // Keeps the copy's memory from step to step. See Note [Passes in a CUDA graph].
    void make_room(bool capturing);
    // Nothing if no kernel can read the two.
    [[nodiscard]] std::optional<kernels::BufferAndCopy> for_kernels() const;
    void roll_back_by_ops(const at::Tensor& skipped) const;

    at::Tensor buffer;  // Undefined until it is seen in this step, unless a graph holds it.
    at::Tensor copy;
    at::Tensor passes;  // On a GPU. As in `kernels::BufferAndCopy`, once the entry is captured.
    std::int64_t version = 0;
    bool statistic = false;
    bool written = false;  // By some forward pass.
    bool seen = false;     // In this step.
    bool copied = false;   // In this step.
    bool captured = false;
  };

  void start_anew();

  std::mutex mutex_;  // Forward passes may run on several threads.
  std::map<std::pair<const void*, std::string>, Entry> entries_;
};

}  // namespace mezzo
