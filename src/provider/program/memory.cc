#include "provider/program/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "kernels/gemm/packed.h"

namespace mezzo::provider {
namespace {

using kernels::round_up;

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

}  // namespace

Bytes allocate_bytes(std::size_t size) {
  if (size < kHugePage / 2) {
    constexpr std::align_val_t kAlignment{kCacheLine};
    return {static_cast<std::byte*>(operator new(size, kAlignment)),
            [](std::byte* data) { operator delete(data, kAlignment); }};
  }
  const std::size_t mapped = round_up(size, kHugePage) + kHugePage;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  madvise(mapping, mapped, MADV_HUGEPAGE);
  void* start = mapping;
  std::size_t room = mapped;
  return {static_cast<std::byte*>(std::align(kHugePage, size, start, room)),
          [=](std::byte*) { munmap(mapping, mapped); }};
}

// Only what is written takes up memory, but a huge page does so whole. So a small model's weights
// fit a first block of small pages.
Bytes WeightMemory::allocate(std::size_t size) {
  size = round_up(size, kCacheLine);
  if (!block_ || size > size_ - used_) {
    size_ = std::max(size, block_ ? 32 * kHugePage : kHugePage / 4);
    block_ = allocate_bytes(size_);
    used_ = 0;
  }
  used_ += size;
  return {block_, block_.get() + (used_ - size)};
}

Workspaces::Block Workspaces::take(std::size_t size) {
  Block block;
  {
    const std::scoped_lock lock(mutex_);
    if (!free_.empty()) {
      block = std::move(free_.back());
      free_.pop_back();
    }
  }
  if (block.size >= size) return block;
  // With room to spare, since a cache of keys and values grows with each run.
  block = {.size = size + (size / 4)};
  block.bytes = allocate_bytes(block.size);
  return block;
}

void Workspaces::give_back(Block block) {
  const std::scoped_lock lock(mutex_);
  free_.push_back(std::move(block));
}

}  // namespace mezzo::provider
