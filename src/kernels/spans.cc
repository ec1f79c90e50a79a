#include "kernels/spans.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

namespace mezzo::kernels {
namespace {

// Enough for the deepest nesting of kernels.
struct Buffers {
  std::array<std::vector<float>, 8> kept;
  size_t borrowed = 0;
};

Buffers& buffers() {
  thread_local Buffers own;
  return own;
}

}  // namespace

void for_each_task(const Threads& threads, size_t tasks, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  // A stronger order would hide races between tasks from ThreadSanitizer.
  const auto claim = [&] { return next.fetch_add(1, std::memory_order_relaxed); };
  const std::function<void()> work = [&] {
    for (size_t i = claim(); i < tasks; i = claim()) task(i);
  };
  const size_t workers = std::min(threads.count, tasks);
  if (workers > 1) {
    threads.run(workers, work);
  } else {
    work();
  }
}

void for_each_row(const Threads& threads, size_t rows, size_t width,
                  const std::function<void(size_t)>& task) {
  const size_t run = divide_up(size_t{1} << 14, std::max<size_t>(width, 1));
  for_each_task(threads, divide_up(rows, run), [&](size_t i) {
    for (size_t row = i * run; row < std::min((i + 1) * run, rows); ++row) task(row);
  });
}

Scratch::Scratch() {
  Buffers& own = buffers();
  if (const size_t slot = own.borrowed++; slot < own.kept.size()) floats_.swap(own.kept[slot]);
}

Scratch::~Scratch() {
  constexpr size_t kMostKept = (size_t{12} << 20) / sizeof(float);
  Buffers& own = buffers();
  const size_t slot = --own.borrowed;
  if (slot < own.kept.size() && floats_.size() <= kMostKept) floats_.swap(own.kept[slot]);
}

float* Scratch::floats(size_t count) {
  constexpr size_t kLine = 64;
  const size_t size = count + (kLine / sizeof(float));
  if (floats_.size() < size) floats_ = std::vector<float>(size);
  void* start = floats_.data();
  size_t room = size * sizeof(float);
  return static_cast<float*>(std::align(kLine, count * sizeof(float), start, room));
}

size_t count_chunks(std::span<const size_t> sizes) {
  size_t count = 0;
  for (const size_t size : sizes) count += divide_up(size, kChunkSize);
  return count;
}

void for_each_chunk(const Threads& threads, std::span<const size_t> sizes,
                    const std::function<void(const Chunk&)>& work) {
  std::vector<Chunk> chunks;
  chunks.reserve(count_chunks(sizes));
  for (size_t array = 0; array < sizes.size(); ++array) {
    for (size_t begin = 0; begin < sizes[array]; begin += kChunkSize) {
      chunks.push_back({.array = array,
                        .begin = begin,
                        .end = std::min(begin + kChunkSize, sizes[array]),
                        .number = chunks.size()});
    }
  }
  // A task is a run of neighbouring chunks, because memory streams fastest in long runs.
  const size_t run = std::clamp<size_t>(chunks.size() / (8 * threads.count), 1, 16);
  for_each_task(threads, divide_up(chunks.size(), run), [&](size_t task) {
    const size_t end = std::min((task + 1) * run, chunks.size());
    for (size_t i = task * run; i < end; ++i) work(chunks[i]);
  });
}

void for_each_chunk(const Threads& threads, size_t size,
                    const std::function<void(const Chunk&)>& work) {
  for_each_chunk(threads, std::span(&size, 1), work);
}

}  // namespace mezzo::kernels
