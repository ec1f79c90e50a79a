#pragma once

// Casts the operands of one product, all in one launch.
//
// Note [Shared casts]
// A tensor that several products read, such as a weight at O1 or the input of attention's three
// projections, should be saved for backward once. But no counter sees every write to a tensor, so
// a cached copy can go stale, and comparing the two would wait for a GPU. So each use casts again,
// into the earlier copy if a backward pass still keeps that alive. A write that autograd has not
// seen then reaches the earlier uses' gradients too, exactly as in fp32. Each use gets its own
// autograd node, so that the uses are summed in fp32.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "torch/devices.h"

namespace mezzo {

class OperandCasts {
 public:
  explicit OperandCasts(at::ScalarType type) : type_(type) {}

  // `tensor.to(type)`, whose values may be missing until `run`.
  at::Tensor add(const at::Tensor& tensor);

  // cuDNN wants an RNN's weights in one block of memory. If `argument` is a list of tensors that
  // lie in one, this casts the whole block and replaces them.
  void add_if_flat(c10::IValue& argument);

  void run() { conversions_.run(); }

 private:
  void queue(const at::Tensor& from, const at::Tensor& to);

  at::ScalarType type_;
  JobQueue<kernels::Conversion> conversions_;
};

// For the end of a region. Copies are shared with later ones, unless a CUDA graph may own them.
void forget_captured_casts();

// Tells autograd that `to` is a copy of `from`.
void record_copy(const at::Tensor& from, const at::Tensor& to);

}  // namespace mezzo
