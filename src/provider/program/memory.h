#pragma once

// Memory for weights and for the tensors within a run. Large blocks ask for huge pages, because a
// product streams through more small pages than the CPU can keep track of.

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace mezzo::provider {

// Each starts at a cache line, and throws std::bad_alloc.
using Bytes = std::shared_ptr<std::byte>;
Bytes allocate_bytes(std::size_t size);

// Lays weights one after the other, so that fetching ahead of one brings the next.
class WeightMemory {
 public:
  Bytes allocate(std::size_t size);

 private:
  Bytes block_;
  std::size_t size_ = 0;
  std::size_t used_ = 0;
};

// One block for each run at a time, which all the regions of a session share. A block only grows,
// and only when a plan needs more than any before it.
class Workspaces {
 public:
  struct Block {
    Bytes bytes;
    std::size_t size = 0;
  };

  Block take(std::size_t size);
  void give_back(Block block);

 private:
  std::mutex mutex_;
  std::vector<Block> free_;
};

}  // namespace mezzo::provider
