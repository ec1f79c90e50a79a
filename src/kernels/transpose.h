#pragma once

#include <cstddef>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

// The first matrix of `from`, and where it is written in fp32, in rows that lie `pitch` apart.
struct WidenedRows {
  Matrices from;
  std::size_t rows = 0;
  std::size_t columns = 0;
  float* to = nullptr;
  std::size_t pitch = 0;
};

// `from` has each column together. It writes rows and columns in fours, with zeros past their ends.
void transpose(const WidenedRows& rows);

}  // namespace mezzo::kernels
