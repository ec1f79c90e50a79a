#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace mezzo::onnx {

// Union-find over the numbers below a size.
class UnionFind {
 public:
  explicit UnionFind(std::size_t size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  // The least member of the set.
  std::int32_t find(std::int32_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(std::int32_t a, std::int32_t b) {
    a = find(a);
    b = find(b);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<std::int32_t> parents_;
};

}  // namespace mezzo::onnx
