#pragma once

// Note [The cache of memory]
// malloc gives a large block back to the system when it is freed, so each training step faults
// its activations in again, 4 KiB at a time. An arena keeps those pages. Blocks are placed by best
// fit in one range of addresses, and neighbours merge, so that any size can reuse any other.
// Pages without a block are given back when the arena would otherwise hold more than its blocks
// have ever needed at once, plus a sixteenth.
//
// The range is not reserved, because a limit on addresses may be set at any time and would count
// it. It lies far from all other mappings, and each page is mapped when a block first needs it.
// Someone else may still map a part of it, so the arena touches only the pages that it has mapped.

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

namespace mezzo {

// Not thread-safe. Only `allocate` needs the heap, so the rest works when memory has run out.
class Arena {
 public:
  static constexpr std::size_t kPageSize = std::size_t{1} << 21;  // A huge page.

  explicit Arena(std::size_t capacity) : capacity_(capacity / kPageSize * kPageSize) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to 64 bytes. Null if there is no room, or if the system refuses.
  [[nodiscard]] void* allocate(std::size_t bytes);
  // Without `keeps`, its memory goes back to the system.
  void deallocate(void* block, bool keeps = true);
  [[nodiscard]] bool owns(const void* block) const { return blocks_.contains(offset_of(block)); }

  // Gives back all memory and addresses outside the blocks, and forgets the peak.
  void release();

  // A child that shared the idle pages would keep its copy of each one that the parent reuses. So
  // they are withheld from it between the first two calls, and the child then calls `release`.
  void before_fork();
  void after_fork_in_parent();

  [[nodiscard]] std::size_t bytes_in_use() const { return bytes_in_use_; }
  [[nodiscard]] std::size_t bytes_idle() const { return count(State::idle) * kPageSize; }
  [[nodiscard]] std::size_t bytes_held() const {
    return bytes_idle() + (count(State::busy) * kPageSize);
  }

 private:
  // A vacant page has addresses, an idle one memory too, and a busy one also a block.
  enum class State : std::uint8_t { unmapped, vacant, idle, busy };
  struct Page {
    std::uint32_t blocks = 0;
    State state = State::unmapped;
  };

  using Gaps = std::map<std::size_t, std::size_t>;                   // Size by offset.
  using GapsBySize = std::set<std::pair<std::size_t, std::size_t>>;  // Size and offset.
  struct GapNodes {
    Gaps::node_type by_offset;
    GapsBySize::node_type by_size;
  };
  struct Block {
    std::size_t size = 0;
    GapNodes nodes;  // For the gap that it will leave.
  };

  [[nodiscard]] std::size_t offset_of(const void* block) const;
  [[nodiscard]] std::byte* address_of(std::size_t page) const { return base_ + (page * kPageSize); }
  [[nodiscard]] std::size_t count(State state) const {
    return counts_.at(static_cast<std::size_t>(state));
  }
  void set_state(std::size_t first, std::size_t end, State state);
  // Calls `visit(first, end)` for each run of pages in `state`, from the highest down.
  template <typename Visit>
  void for_each_run(State state, std::size_t first, std::size_t end, Visit visit);

  bool find_range();
  bool map_pages(std::size_t first, std::size_t end);
  void unmap_vacant_pages();
  void keep_idle_pages(std::size_t limit);
  void give_back_ends(std::size_t offset, std::size_t size);
  void advise_on_idle_pages(int advice);

  static GapNodes new_nodes();
  void add_gap(std::size_t offset, std::size_t size, GapNodes nodes);
  GapNodes remove_gap(std::size_t offset, std::size_t size);

  std::byte* base_ = nullptr;
  std::size_t capacity_;

  std::unordered_map<std::size_t, Block> blocks_;  // By offset.
  Gaps gaps_;
  GapsBySize gaps_by_size_;
  std::size_t bytes_in_use_ = 0;

  std::vector<Page> pages_;                 // Up to the highest that a block has asked for.
  std::array<std::size_t, 4> counts_ = {};  // Of the pages in each state.
  std::size_t peak_ = 0;                    // Of the busy pages.
};

}  // namespace mezzo
