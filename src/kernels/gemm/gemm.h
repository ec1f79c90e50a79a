#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/formats.h"
#include "kernels/spans.h"

namespace mezzo::kernels {

// A batch of matrices. Strides count elements; a zero stride repeats.
struct Matrices {
  const void* data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::size_t batch_stride = 0;
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;

  [[nodiscard]] std::size_t offset(std::size_t matrix, std::size_t row, std::size_t column) const {
    return (matrix * batch_stride) + (row * row_stride) + (column * column_stride);
  }
  [[nodiscard]] Matrices advanced(std::size_t elements) const {
    Matrices moved = *this;
    moved.data = static_cast<const std::byte*>(data) + (elements * size_of(dtype));
    return moved;
  }
  [[nodiscard]] Matrices transposed() const {
    Matrices turned = *this;
    std::swap(turned.row_stride, turned.column_stride);
    return turned;
  }
};

inline Matrices dense_matrix(const float* data, std::size_t columns) {
  return {.data = data, .row_stride = columns, .column_stride = 1};
}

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
  Span result;                                  // Dense and row-major. May be the addend's memory.
  bool rounds = false;                          // Operands in fp32 may be rounded to bf16.
  const std::uint16_t* packed_right = nullptr;  // From `packed_for_reuse`.
};

// Sums in fp32 and rounds once. It multiplies with the CPU's bf16 instructions where it can. A GEMM
// copies its operands into cache-sized blocks anyway, and otherwise this one widens them on the
// way, so it runs at fp32's speed and makes no fp32 matrix.
void multiply(const Gemm& gemm, const Threads& threads);

// Packs the right operand of a product that will be repeated. Null where that would not help.
const std::uint16_t* packed_for_reuse(const Gemm& gemm, Scratch& memory, const Threads& threads);

}  // namespace mezzo::kernels
