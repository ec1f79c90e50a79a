#pragma once

#include <cstddef>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// Widens the first matrix of `from`, which has each column together, to rows that lie `pitch`
// apart. It writes rows and columns in fours, with zeros past their ends.
struct Transposition {
  Matrices from;
  std::size_t rows = 0;
  std::size_t columns = 0;
  float* to = nullptr;
  std::size_t pitch = 0;
};

void transpose(const Transposition& transposition);

}  // namespace mezzo::kernels
