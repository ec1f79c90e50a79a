#include "core/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <memory>

namespace mezzo {
namespace {

constexpr size_t kAlignment = 64;

constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

}  // namespace

Arena::Arena(size_t capacity) {
  const size_t size = capacity / kPageSize * kPageSize;
  size_t space = size + kPageSize;
  void* start = mmap(nullptr, space, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  mapping_ = start;
  base_ = static_cast<std::byte*>(std::align(kPageSize, size, start, space));
  capacity_ = size;
#ifdef MADV_HUGEPAGE
  madvise(base_, capacity_, MADV_HUGEPAGE);
#endif
  add_gap(0, capacity_);
}

Arena::~Arena() {
  if (mapping_ != nullptr) munmap(mapping_, capacity_ + kPageSize);
}

bool Arena::owns(const void* block) const {
  const std::less<> before;
  return !before(block, base_) && before(block, base_ + capacity_);
}

void* Arena::allocate(size_t bytes) {
  if (bytes >= capacity_) return nullptr;
  // One line more keeps tensors of round sizes from starting in the same cache set.
  const size_t size = (divide_up(bytes, kAlignment) + 1) * kAlignment;
  const auto best = gaps_by_size_.lower_bound({size, 0});
  if (best == gaps_by_size_.end()) return nullptr;
  const auto [room, offset] = *best;
  if (!map_up_to(offset + size)) return nullptr;
  remove_gap(offset, room);
  if (room > size) add_gap(offset + size, room - size);
  blocks_.emplace(offset, size);
  bytes_in_use_ += size;
  for (size_t page = offset / kPageSize; page * kPageSize < offset + size; ++page) {
    if (blocks_on_page_[page]++ > 0) continue;
    ++busy_;
    idle_.erase(page);
  }
  peak_ = std::max(peak_, busy_);
  keep_idle_pages(peak_ + (peak_ / 16) - busy_);
  return base_ + offset;
}

void Arena::deallocate(void* block, bool keeps) {
  auto offset = static_cast<size_t>(static_cast<std::byte*>(block) - base_);
  size_t size = blocks_.extract(offset).mapped();
  bytes_in_use_ -= size;
  for (size_t page = offset / kPageSize; page * kPageSize < offset + size; ++page) {
    if (--blocks_on_page_[page] > 0) continue;
    --busy_;
    idle_.insert(page);
  }
  if (const auto next = gaps_.find(offset + size); next != gaps_.end()) {
    size += next->second;
    remove_gap(next->first, next->second);
  }
  if (const auto next = gaps_.lower_bound(offset); next != gaps_.begin()) {
    const auto [start, room] = *std::prev(next);
    if (start + room == offset) {
      remove_gap(start, room);
      offset = start;
      size += room;
    }
  }
  add_gap(offset, size);
  if (keeps) return;
  keep_idle_pages(0);
  give_back(offset, size);
}

void Arena::release() {
  keep_idle_pages(0);
  for (const auto& [offset, size] : gaps_) give_back(offset, size);
  peak_ = busy_;
}

// Only now does the system count the range against a limit on memory.
bool Arena::map_up_to(size_t end) {
  const size_t mapped = blocks_on_page_.size();
  const size_t pages = divide_up(end, kPageSize);
  if (pages <= mapped) return true;
  std::byte* start = base_ + (mapped * kPageSize);
  if (mprotect(start, (pages - mapped) * kPageSize, PROT_READ | PROT_WRITE) != 0) return false;
  blocks_on_page_.resize(pages);
  return true;
}

void Arena::add_gap(size_t offset, size_t size) {
  gaps_.emplace(offset, size);
  gaps_by_size_.emplace(size, offset);
}

void Arena::remove_gap(size_t offset, size_t size) {
  gaps_.erase(offset);
  gaps_by_size_.erase({size, offset});
}

// The highest go first: best fit turns to the end of the range last.
void Arena::keep_idle_pages(size_t count) {
  while (idle_.size() > count) {
    const size_t last = idle_.extract(std::prev(idle_.end())).value();
    size_t first = last;
    while (idle_.size() > count && idle_.erase(first - 1) > 0) --first;
    give_back(first * kPageSize, (last + 1 - first) * kPageSize);
  }
}

// As far as the range covers whole pages of the system's, which are smaller than the arena's.
void Arena::give_back(size_t offset, size_t size) {
  static const auto small = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t begin = divide_up(offset, small) * small;
  const size_t end = std::min(offset + size, blocks_on_page_.size() * kPageSize) / small * small;
  if (begin < end) madvise(base_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace mezzo
