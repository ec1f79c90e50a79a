#pragma once

#include <cstddef>

#include "kernels/spans.h"

namespace mezzo::kernels {

// A batch of matrices. Strides count elements; a zero stride repeats.
struct Matrices {
  const void* data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::size_t batch_stride = 0;
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;
};

// result = alpha * left x right + beta * addend, for each of `batch` products.
struct Gemm {
  std::size_t batch = 1;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t depth = 0;
  Matrices left;    // rows x depth
  Matrices right;   // depth x columns
  Matrices addend;  // rows x columns; may have no data
  float alpha = 1;
  float beta = 1;
  Span result;  // Dense and row-major.
};

// Multiplies and sums in fp32 and rounds once. A GEMM copies its operands into cache-sized blocks
// anyway; this one widens them on the way, so it runs at fp32's speed and makes no fp32 matrix.
void multiply(const Gemm& gemm, const Threads& threads);

}  // namespace mezzo::kernels
