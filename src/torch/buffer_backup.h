#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <string_view>
#include <unordered_map>

namespace mezzo {

// A model's buffers as they were before the forward passes of the coming step, so that a step
// that is skipped leaves no trace in them.
class BufferBackup {
 public:
  // Keeps the first copy that it is given of each buffer. `name` is the one in its own module.
  void remember(std::string_view name, const at::Tensor& buffer);

  // Puts back the running statistics of norms, and any other buffer that is no longer finite.
  void roll_back();

  void clear();

 private:
  struct Entry {
    at::Tensor buffer;
    at::Tensor copy;
    bool statistic = false;
  };

  std::mutex mutex_;  // Forward passes may run on several threads.
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace mezzo
