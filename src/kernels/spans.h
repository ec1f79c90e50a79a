#pragma once

// What every kernel works on: runs of numbers in a format known at run time, and borrowed threads.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "mezzo/dtype.h"

namespace mezzo::kernels {

struct ConstSpan {
  const void* data = nullptr;
  std::size_t size = 0;
  Dtype dtype = Dtype::fp32;
};

struct Span {
  void* data = nullptr;
  std::size_t size = 0;
  Dtype dtype = Dtype::fp32;
};

// The host framework's threads. `run(n, work)` calls `work` n times, at once if it can, and
// returns when all calls have. No result of a kernel depends on `count`.
struct Threads {
  std::size_t count = 1;
  std::function<void(std::size_t, const std::function<void()>&)> run;
};

// Calls `task(i)` for each i below `tasks`. Threads take the next task as they come free.
void for_each_task(const Threads& threads, std::size_t tasks,
                   const std::function<void(std::size_t)>& task);

// Calls `task(row)` for each row, with enough rows of `width` elements to a task to repay it.
void for_each_row(const Threads& threads, std::size_t rows, std::size_t width,
                  const std::function<void(std::size_t)>& task);

constexpr std::size_t divide_up(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

// Working memory, borrowed from the few buffers that a thread keeps between calls.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Starts at a cache line. Valid until the next call, and not cleared.
  float* floats(std::size_t count);

 private:
  std::vector<float> floats_;
};

// A piece of one of several arrays. Arrays are cut at multiples of kChunkSize.
struct Chunk {
  std::size_t array = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t number = 0;  // Counted over all the arrays.
};

inline constexpr std::size_t kChunkSize = std::size_t{1} << 16;

std::size_t count_chunks(std::span<const std::size_t> sizes);
void for_each_chunk(const Threads& threads, std::span<const std::size_t> sizes,
                    const std::function<void(const Chunk&)>& work);
void for_each_chunk(const Threads& threads, std::size_t size,
                    const std::function<void(const Chunk&)>& work);

}  // namespace mezzo::kernels
