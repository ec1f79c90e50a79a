#pragma once

// Copies of a model's buffers, and putting them back after a step that was skipped. Both devices
// run this code. It moves and tests bits, so it serves any type.

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define MEZZO_ON_BOTH_DEVICES __host__ __device__
#else
#define MEZZO_ON_BOTH_DEVICES
#endif

namespace mezzo::kernels {

struct BufferAndCopy {
  void* buffer = nullptr;
  void* copy = nullptr;
  std::size_t size = 0;
  std::size_t width = 4;  // Of an element: 2, 4 or 8 bytes.
  // If given, the number of passes since the last step. Only the first is backed up, and with none
  // there is nothing to put back. The host cannot count the passes that a CUDA graph replays.
  const std::int32_t* passes = nullptr;

  // Calls `body` with the buffer and the copy as arrays of unsigned integers.
  template <class Body>
  MEZZO_ON_BOTH_DEVICES void with_words(const Body& body) const {
    if (width == 2) {
      body(static_cast<std::uint16_t*>(buffer), static_cast<std::uint16_t*>(copy));
    } else if (width == 4) {
      body(static_cast<std::uint32_t*>(buffer), static_cast<std::uint32_t*>(copy));
    } else {
      body(static_cast<std::uint64_t*>(buffer), static_cast<std::uint64_t*>(copy));
    }
  }
};

struct Backup {
  BufferAndCopy pair;

  // Copies every `stride`th element from `begin` up to `end`.
  MEZZO_ON_BOTH_DEVICES void run(std::size_t begin, std::size_t end, std::size_t stride) const {
    if (pair.passes != nullptr && *pair.passes != 0) return;
    pair.with_words([=](const auto* buffer, auto* copy) {
      for (std::size_t i = begin; i < end; i += stride) copy[i] = buffer[i];
    });
  }
};

// A norm's statistic is put back if the step was skipped or the buffer is spoilt. Any other buffer
// is put back only if both hold. A buffer is spoilt if it is not finite, and its copy is. Outside
// statistics, minus infinity is taken for a mask and counts as finite.
struct Rollback {
  BufferAndCopy pair;
  std::uint64_t exponent = 0;  // The bits that are all set in infinity and NaN; none for integers.
  bool statistic = false;
  bool skipped = false;
  const float* clip = nullptr;  // If given, it says whether the step was skipped, as in `Update`.

  // For thread number `thread` of `threads`, which all call it. `any` tells whether its argument is
  // true for any of them.
  template <class Any>
  MEZZO_ON_BOTH_DEVICES void run(std::size_t thread, std::size_t threads, const Any& any) const {
    const bool was_skipped = clip != nullptr ? !(*clip >= 0) : skipped;
    if ((pair.passes != nullptr && *pair.passes == 0) || !(was_skipped || statistic)) return;
    pair.with_words([&](auto* buffer, const auto* copy) {
      const auto is_finite = [&](const auto* words) {
        const std::uint64_t masked = exponent | (std::uint64_t{1} << ((8 * sizeof(*words)) - 1));
        bool found = false;
        for (std::size_t i = thread; i < pair.size; i += threads) {
          found |= (words[i] & exponent) == exponent && (statistic || words[i] != masked);
        }
        return exponent == 0 || !any(found);
      };
      if (!(was_skipped && statistic) && (is_finite(buffer) || !is_finite(copy))) return;
      for (std::size_t i = thread; i < pair.size; i += threads) buffer[i] = copy[i];
    });
  }

  // On one thread of the host.
  void run() const { run(0, 1, std::identity()); }
};

}  // namespace mezzo::kernels

#undef MEZZO_ON_BOTH_DEVICES
