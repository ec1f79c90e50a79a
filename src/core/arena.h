#pragma once

// Note [The cache of memory]
// malloc gives a large block back to the system when it is freed, so each training step faults
// its activations in again, 4 KiB at a time. An arena keeps those pages. Blocks are placed by best
// fit in one range of addresses, and neighbours merge, so that any size can reuse any other.
// Pages without a block are given back when the arena would otherwise hold more than its blocks
// have ever needed at once, plus a sixteenth.

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

namespace mezzo {

// Not thread-safe, except for `owns`.
class Arena {
 public:
  static constexpr std::size_t kPageSize = std::size_t{1} << 21;  // A huge page.

  // Reserves addresses, not memory. If the system refuses, nothing can be allocated.
  explicit Arena(std::size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to 64 bytes. Null if there is no room.
  [[nodiscard]] void* allocate(std::size_t bytes);
  // Without `keeps`, its memory goes back to the system.
  void deallocate(void* block, bool keeps = true);
  [[nodiscard]] bool owns(const void* block) const;

  // Gives back all memory outside the blocks, and forgets the peak.
  void release();

  [[nodiscard]] std::size_t bytes_in_use() const { return bytes_in_use_; }
  [[nodiscard]] std::size_t bytes_held() const { return (busy_ + idle_.size()) * kPageSize; }

 private:
  bool map_up_to(std::size_t end);
  void add_gap(std::size_t offset, std::size_t size);
  void remove_gap(std::size_t offset, std::size_t size);
  void keep_idle_pages(std::size_t count);
  void give_back(std::size_t offset, std::size_t size);

  void* mapping_ = nullptr;
  std::byte* base_ = nullptr;
  std::size_t capacity_ = 0;

  std::unordered_map<std::size_t, std::size_t> blocks_;         // Size by offset.
  std::map<std::size_t, std::size_t> gaps_;                     // Likewise.
  std::set<std::pair<std::size_t, std::size_t>> gaps_by_size_;  // Size and offset.
  std::size_t bytes_in_use_ = 0;

  std::vector<std::uint32_t> blocks_on_page_;
  std::set<std::size_t> idle_;  // Pages that are held, and have no block.
  std::size_t busy_ = 0;
  std::size_t peak_ = 0;  // Of `busy_`.
};

}  // namespace mezzo
