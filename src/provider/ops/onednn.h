#pragma once

// The innermost multiply on a CPU with bf16 instructions.
//
// Note [oneDNN has no threads here]
// Its OpenMP pool and the runtime's would spin against each other. So it gets one tile at a time,
// on the runtime's threads, with OpenMP limited to the calling one. It is opened at run time and
// its functions are looked up in it, so that no copy which torch or numpy brought stands in.

#include <cstddef>
#include <memory>
#include <string>

#include "kernels/gemm/packed.h"

namespace mezzo::provider {

class OneDnn {
 public:
  static constexpr std::size_t kMostPrimitives = 512;

  // Throws std::runtime_error without the library. With fp32, the operands of a tile are floats in
  // the same layouts, and any kernel is used, however slow: so any CPU can test this class.
  explicit OneDnn(Dtype operands);
  OneDnn(const OneDnn&) = delete;
  OneDnn& operator=(const OneDnn&) = delete;
  ~OneDnn();

  // False, with nothing written, if it has no fast kernel for the tile. Safe from several threads.
  bool multiply(const kernels::Tile& tile);

  [[nodiscard]] std::size_t cached_primitives() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct NativeMultiply {
  OneDnn* library = nullptr;  // Null on a plain CPU, or if there is a problem.
  std::string problem;
};

// The first call checks the library against `multiply_widening`.
const NativeMultiply& native_multiply();

}  // namespace mezzo::provider
