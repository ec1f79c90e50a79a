#pragma once

// What MatMul, Gemm and Conv have in common: tiles, threads and the innermost multiply, which is
// all that differs between CPUs with and without bf16 instructions.

#include <cstddef>
#include <cstdint>
#include <functional>

#include "kernels/gemm/packed.h"
#include "provider/program/sweep.h"

namespace mezzo::provider {

// Matrices of one shape in the packed layout.
class Packed {
 public:
  // From a tensor of the shape [count, depth, columns].
  Packed(const Host& host, const Tensor& matrices);

  [[nodiscard]] const std::uint16_t* panels(std::size_t matrix, std::size_t column) const;

 private:
  std::size_t depth_;
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

// Some rows of the left operand, or some columns of the right.
struct Range {
  std::size_t matrix = 0;
  std::size_t first = 0;
  std::size_t count = 0;
};

struct LeftRows {
  const std::uint16_t* data = nullptr;
  std::size_t pitch = 0;
};

struct Product {
  std::size_t batch = 1;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t depth = 0;
  bool side_by_side = false;  // The results; else one is under the other.
  std::function<LeftRows(const Range&, kernels::Scratch&)> left;
  std::function<const std::uint16_t*(const Range&, kernels::Scratch&)> right;  // Packed.
};

// Up to this many rows, the time goes into reading the right operand.
inline constexpr std::size_t kMostGemvRows = 4;

void multiply(const Host& host, const Product& product, const Sink& sink);

std::uint16_t* halves(kernels::Scratch& scratch, std::size_t count);

}  // namespace mezzo::provider
