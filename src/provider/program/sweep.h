#pragma once

// Note [Sources and sweeps]
// A product, a convolution, a pool or a norm writes nothing itself. It is a source, which hands its
// result over in blocks of fp32 while they are in the cache. A sweep takes each block through the
// elementwise ops that follow, and stores only the tensors that something else reads. So bias,
// activation, residual, mask and casts cost no pass over memory, in any combination.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "kernels/nn/pointwise.h"
#include "provider/program/planner.h"

namespace mezzo::provider {

// Part of a result that is seen as a matrix, whose columns are its innermost axis.
struct Block {
  std::size_t row = 0;
  std::size_t column = 0;
  std::size_t rows = 0;
  std::size_t columns = 0;
  float* data = nullptr;
};

// Memory for some whole rows from `row` on, which only one task sees.
struct Window {
  void* data = nullptr;
  std::size_t row = 0;
};

// A formula's first two planes. The tensors follow.
inline constexpr std::size_t kBlockPlane = 0;
inline constexpr std::size_t kWindowPlane = 1;
inline constexpr std::size_t kFirstTensorPlane = 2;

// The axes of some tensors of one shape, from the inside out, and as few as describe them all.
// There are at least two.
struct Grid {
  // With `keeps_columns`, the innermost axis is joined with no other.
  Grid(const Shape& shape, std::span<const Tensor> tensors, bool keeps_columns);

  [[nodiscard]] std::size_t stride(std::size_t axis, std::size_t tensor) const {
    return strides[(axis * count) + tensor];
  }

  std::size_t count;
  Shape sizes;
  Few<std::size_t, 12> strides;
};

class Sweep {
 public:
  Sweep(Planner& planner, std::span<const kernels::Term> terms, std::span<const Tensor> tensors,
        Grid grid, std::size_t block_pitch, const kernels::Plane& window);

  void operator()(const Block& block, const Window& window) const;

 private:
  struct Array {
    Address address;
    std::size_t element_size;
  };

  Grid grid_;
  Few<Array, 4> arrays_;
  std::size_t block_pitch_;
  std::size_t window_pitch_;
  std::size_t window_element_size_;
  kernels::Formula formula_;
};

struct Sink {
  const Sweep& sweep;
  Window window;

  void operator()(const Block& block) const { sweep(block, window); }
};

struct Source {
  Shape sizes;            // Of the result's axes, in the order of their memory.
  std::size_t pitch = 0;  // Of each block.
  // Between them, the tasks give each element to the sink once. None runs for an empty shape.
  std::size_t tasks = 0;
  std::function<void(std::size_t task, const Sink&)> produce;
  // If it is set, it gives any rows within one stretch of `period`, as another source needs them.
  std::function<void(std::size_t first, std::size_t count, const Sink&)> produce_rows;
  std::size_t period = 0;
  std::vector<Tensor> reads;
};

// Tasks of about the least size that repays handing them to another thread.
struct Blocks {
  Blocks(std::size_t rows, std::size_t columns, std::size_t elements = std::size_t{1} << 14);

  [[nodiscard]] std::size_t tasks() const { return kernels::divide_up(rows, height) * across; }
  [[nodiscard]] Block at(std::size_t task) const;

  std::size_t rows;
  std::size_t columns;
  std::size_t width;
  std::size_t height;
  std::size_t across;
};

kernels::Storage storage_of(Element type);

}  // namespace mezzo::provider
