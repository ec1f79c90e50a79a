#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "torch/tensors.h"

namespace mezzo {

// At most one `Note` for each block of memory, which lasts as long as that and holds on every
// thread. Memory without one has a default `Note`.
template <class Note>
class MemoryNotes {
 public:
  static MemoryNotes& instance() {
    static MemoryNotes& notes = *new MemoryNotes;  // Other threads may outlive the statics.
    return notes;
  }

  Note find(const c10::Storage& memory) {
    if (!is_used_ || !is_watched(memory)) return {};
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(memory.unsafeGetStorageImpl());
    return found == entries_.end() ? Note{} : found->second.note;
  }

  void set(const c10::Storage& memory, Note note) {
    const std::scoped_lock lock(mutex_);
    is_used_ = true;
    if (entries_.size() > sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.memory.expired(); });
      sweep_at_ = (2 * entries_.size()) + 64;
    }
    entries_.insert_or_assign(
        memory.unsafeGetStorageImpl(),
        Entry{.memory = memory.getWeakStorageImpl(), .note = std::move(note)});
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;  // Keeps the address from being reused.
    Note note;
  };

  std::mutex mutex_;
  std::atomic<bool> is_used_ = false;
  std::unordered_map<const void*, Entry> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace mezzo
