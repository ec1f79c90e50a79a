#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace mezzo::onnx {

// In bytes.
struct Memory {
  std::int64_t resident = 0;
  std::int64_t peak = 0;
};

// This process's, once its allocators have given back what is free.
Memory memory_now();

// Runs `work` in a forked process, where nothing else has left memory behind to be used again.
// Empty if that fails. The caller must have no other threads.
std::optional<Memory> in_own_process(const std::function<Memory()>& work);

}  // namespace mezzo::onnx
