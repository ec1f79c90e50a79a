#pragma once

// Note [Sources and sweeps]
// A product, a convolution, a pool or a norm writes nothing itself. It is a source, which hands its
// result over in blocks of fp32 while they are in the cache. A sweep takes each block through the
// elementwise ops that follow, and stores only the tensors that something else reads. So bias,
// activation, residual, mask and casts cost no pass over memory, in any combination.

#include <cstddef>
#include <functional>
#include <vector>

#include "kernels/nn/pointwise.h"
#include "provider/program/tensor.h"

namespace mezzo::provider {

// Part of a result that is seen as a matrix.
struct Block {
  std::size_t row = 0;
  std::size_t column = 0;
  std::size_t rows = 0;
  std::size_t columns = 0;
  float* data = nullptr;
  std::size_t pitch = 0;
};

using Sink = std::function<void(const Block&)>;

struct Source {
  Shape shape;
  Order order;              // In which the matrix holds the elements.
  std::size_t columns = 1;  // 1, or the size of the last axis in that order.
  // Gives each element to the sink once, from any thread. Not called for an empty shape.
  std::function<void(const Sink&)> produce;
};

// The formula's plane 0 is the source, and the tensors follow, broadcast to its shape. Those that
// it stores must be dense in its order. Without `produce`, the formula only has the tensors.
void sweep(const Host& host, const Source& source, const kernels::Formula& formula,
           const std::vector<Tensor>& tensors);

// `to` is dense in `order`, and has the same shape.
void copy(const Host& host, const Tensor& from, const Tensor& to, const Order& order);

// These copy only if they have to.
Tensor arranged(const Host& host, const Tensor& tensor, Element type, const Order& order);
Tensor reshaped(const Host& host, const Tensor& tensor, const Shape& shape);

}  // namespace mezzo::provider
