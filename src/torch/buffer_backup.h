#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace mezzo {

// A model's buffers as they were before the forward passes of the coming step, so that a step
// that is skipped leaves no trace in them.
class BufferBackup {
 public:
  // To be called before and after a forward pass, which may replace the tensor. Keeps a copy of
  // the first one that it is shown under this name in this module.
  void show(std::uintptr_t module, const std::string& name, const at::Tensor& buffer);

  // Puts back the running statistics of norms, and any other buffer that is no longer finite.
  void roll_back();

  // Puts back only statistics that are no longer finite, as after a pass for another model's step.
  void commit();

  // One or the other as `finite` says, a bool on a device, without waiting for it. That takes
  // plain buffers on the same device.
  [[nodiscard]] bool can_conclude_on(at::Device device);
  void conclude(const at::Tensor& finite);

  void clear();

 private:
  using Place = std::pair<std::uintptr_t, std::string>;

  struct Entry {
    at::Tensor buffer;
    std::int64_t version = 0;
    at::Tensor copy;
    bool statistic = false;
  };

  static void put_back(const Entry& entry, bool if_finite);

  std::mutex mutex_;  // Forward passes may run on several threads.
  std::map<Place, Entry> entries_;
  std::set<Place> written_;  // By some forward pass.
};

}  // namespace mezzo
