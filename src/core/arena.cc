#include "core/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>

namespace mezzo {
namespace {

constexpr size_t kAlignment = 64;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// An eighth of the addresses of an x86-64 process.
constexpr size_t kWidestSearch = size_t{1} << 44;

constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

bool map_at(std::byte* start, size_t bytes) {
  void* found = mmap(start, bytes, PROT_READ | PROT_WRITE, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
  if (found == MAP_FAILED) return false;
  if (found != start) {  // Before Linux 4.17 the address is only a hint.
    munmap(found, bytes);
    return false;
  }
  madvise(start, bytes, MADV_HUGEPAGE);
  return true;
}

}  // namespace

void Arena::set_state(size_t first, size_t end, State state) {
  for (size_t page = first; page < end; ++page) {
    --counts_.at(static_cast<size_t>(std::exchange(pages_[page].state, state)));
    ++counts_.at(static_cast<size_t>(state));
  }
}

template <typename Visit>
void Arena::for_each_run(State state, size_t first, size_t end, Visit visit) {
  while (end > first && count(state) > 0) {
    while (end > first && pages_[end - 1].state != state) --end;
    size_t start = end;
    while (start > first && pages_[start - 1].state == state) --start;
    if (start < end) visit(start, end);
    end = start;
  }
}

Arena::~Arena() {
  for (const State state : {State::busy, State::idle}) {
    for_each_run(state, 0, pages_.size(),
                 [&](size_t first, size_t end) { set_state(first, end, State::vacant); });
  }
  unmap_vacant_pages();
}

size_t Arena::offset_of(const void* block) const {
  return std::bit_cast<std::uintptr_t>(block) - std::bit_cast<std::uintptr_t>(base_);
}

void* Arena::allocate(size_t bytes) try {
  if (bytes >= capacity_ || (base_ == nullptr && !find_range())) return nullptr;
  // One line more keeps tensors of round sizes from starting in the same cache set.
  const size_t size = (divide_up(bytes, kAlignment) + 1) * kAlignment;
  const auto best = gaps_by_size_.lower_bound({size, 0});
  if (best == gaps_by_size_.end()) return nullptr;
  const auto [room, offset] = *best;
  const size_t first = offset / kPageSize;
  const size_t end = divide_up(offset + size, kPageSize);
  const bool grows = end > pages_.size();
  if (!map_pages(first, end)) return nullptr;
  blocks_.emplace(offset, Block{.size = size, .nodes = new_nodes()});

  // Nothing fails from here on.
  GapNodes nodes = remove_gap(offset, room);
  if (room > size) add_gap(offset + size, room - size, std::move(nodes));
  bytes_in_use_ += size;
  for (size_t page = first; page < end; ++page) ++pages_[page].blocks;
  set_state(first, end, State::busy);
  peak_ = std::max(peak_, count(State::busy));
  keep_idle_pages(peak_ + (peak_ / 16) - count(State::busy));
  // At other times a step that repeats could map and unmap the same pages for ever.
  if (grows) unmap_vacant_pages();
  return base_ + offset;
} catch (const std::bad_alloc&) {
  return nullptr;
}

void Arena::deallocate(void* block, bool keeps) {
  size_t offset = offset_of(block);
  auto [size, nodes] = std::move(blocks_.extract(offset).mapped());
  bytes_in_use_ -= size;
  for (size_t page = offset / kPageSize; page * kPageSize < offset + size; ++page) {
    if (--pages_[page].blocks == 0) set_state(page, page + 1, State::idle);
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
  add_gap(offset, size, std::move(nodes));
  if (keeps) return;
  keep_idle_pages(0);
  unmap_vacant_pages();
  give_back_ends(offset, size);
}

void Arena::release() {
  keep_idle_pages(0);
  unmap_vacant_pages();
  for (const auto& [offset, size] : gaps_) give_back_ends(offset, size);
  peak_ = count(State::busy);
}

void Arena::before_fork() { advise_on_idle_pages(MADV_WIPEONFORK); }

void Arena::after_fork_in_parent() { advise_on_idle_pages(MADV_KEEPONFORK); }

void Arena::advise_on_idle_pages(int advice) {
  for_each_run(State::idle, 0, pages_.size(), [&](size_t first, size_t end) {
    madvise(address_of(first), (end - first) * kPageSize, advice);
  });
}

// The system fills a stretch of free addresses from one end, so it comes to the middle last.
bool Arena::find_range() {
  for (size_t span = kWidestSearch; span / 2 > capacity_; span /= 2) {
    void* start = mmap(nullptr, span, PROT_NONE, kAnonymous, -1, 0);
    if (start == MAP_FAILED) continue;
    munmap(start, span);
    add_gap(0, capacity_, new_nodes());
    void* middle = static_cast<std::byte*>(start) + ((span - capacity_) / 2);
    base_ = static_cast<std::byte*>(std::align(kPageSize, capacity_, middle, span));
    return true;
  }
  return false;
}

bool Arena::map_pages(size_t first, size_t end) {
  if (const size_t known = pages_.size(); end > known) {
    pages_.resize(end);
    counts_.at(static_cast<size_t>(State::unmapped)) += end - known;
  }
  bool mapped = true;
  for_each_run(State::unmapped, first, end, [&](size_t from, size_t to) {
    mapped = mapped && map_at(address_of(from), (to - from) * kPageSize);
    if (mapped) set_state(from, to, State::vacant);
  });
  return mapped;
}

void Arena::unmap_vacant_pages() {
  for_each_run(State::vacant, 0, pages_.size(), [&](size_t first, size_t end) {
    // This fails if the process has as many mappings as it may.
    if (munmap(address_of(first), (end - first) * kPageSize) != 0) return;
    set_state(first, end, State::unmapped);
  });
}

// The highest go first: best fit turns to the end of the range last.
void Arena::keep_idle_pages(size_t limit) {
  if (count(State::idle) <= limit) return;
  for_each_run(State::idle, 0, pages_.size(), [&](size_t first, size_t end) {
    const size_t excess = std::min(end - first, count(State::idle) - limit);
    if (excess == 0) return;
    madvise(address_of(end - excess), excess * kPageSize, MADV_DONTNEED);
    set_state(end - excess, end, State::vacant);
  });
}

// The parts of a gap that share a page with a block, as far as they cover the system's small pages.
void Arena::give_back_ends(size_t offset, size_t size) {
  static const auto small = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (const size_t page : {offset / kPageSize, (offset + size - 1) / kPageSize}) {
    if (page >= pages_.size() || pages_[page].state != State::busy) continue;
    const size_t begin = divide_up(std::max(offset, page * kPageSize), small) * small;
    const size_t end = std::min(offset + size, (page + 1) * kPageSize) / small * small;
    if (begin < end) madvise(base_ + begin, end - begin, MADV_DONTNEED);
  }
}

Arena::GapNodes Arena::new_nodes() {
  return {.by_offset = Gaps{{0, 0}}.extract(0), .by_size = GapsBySize{{0, 0}}.extract({0, 0})};
}

void Arena::add_gap(size_t offset, size_t size, GapNodes nodes) {
  nodes.by_offset.key() = offset;
  nodes.by_offset.mapped() = size;
  nodes.by_size.value() = {size, offset};
  gaps_.insert(std::move(nodes.by_offset));
  gaps_by_size_.insert(std::move(nodes.by_size));
}

Arena::GapNodes Arena::remove_gap(size_t offset, size_t size) {
  return {.by_offset = gaps_.extract(offset), .by_size = gaps_by_size_.extract({size, offset})};
}

}  // namespace mezzo
