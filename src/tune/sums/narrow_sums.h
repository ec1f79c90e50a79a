#pragma once

// Computes a node again with the sums of a target that has only fp16 for them. See Note
// [Emulation].

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/spans.h"
#include "onnx/graph/graph.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {

// An operand that is left out has no data.
struct Operands {
  struct Tensor {
    const float* data = nullptr;
    Shape shape;
  };
  Tensor exact;  // The node's result with sums in fp32.
  Tensor first;
  Tensor second;
  Tensor third;
  std::vector<std::int64_t> axes;  // If they come as an input.
};

struct SumJob {
  const Node* node = nullptr;
  Summation summation;
  Operands operands;
  float* result = nullptr;  // Has the shape of `exact`.
  kernels::Threads threads;
};

bool can_emulate_sums(const Node& node);

// The runtime has run the node, so its operands and attributes agree.
void emulate_sums(const SumJob& job);

// For each kind of node.
void emulate_matmul(const SumJob& job);
void emulate_gemm(const SumJob& job);
void emulate_convolution(const SumJob& job);
void emulate_pool(const SumJob& job);
void emulate_reduction(const SumJob& job);
void emulate_softmax(const SumJob& job);
void emulate_running_sum(const SumJob& job);
void emulate_formula(const SumJob& job);

}  // namespace mezzo::onnx
