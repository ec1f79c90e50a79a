#pragma once

#include <cstdint>
#include <vector>

namespace mezzo::onnx {

// Costs `cost` unless all its members are on one side.
struct Net {
  std::vector<std::int32_t> members;
  std::int64_t cost = 0;
};

// Says for each number below `size` whether it is on the side of `source`, in the cheapest division
// that parts `source` from `sink`. Of several it returns that with the least on the source's side.
std::vector<bool> min_cut(std::int32_t size, const std::vector<Net>& nets, std::int32_t source,
                          std::int32_t sink);

}  // namespace mezzo::onnx
