#pragma once

// Reductions whose results stay in fp32, for a formula to finish.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/gemm.h"
#include "kernels/transpose.h"

namespace mezzo::kernels {

enum class Normalization : std::uint8_t {
  softmax,
  standardize,  // To a mean of 0 and a variance of 1.
  rescale,      // To a mean square of 1.
};

// Of each row. `from` has its columns together, and may be `to`.
void normalize_rows(Normalization normalization, const WidenedRows& rows, float epsilon);

// The largest and the smallest are NaN if any number is.
enum class Reduction : std::uint8_t { sum, sum_of_squares, max, min };

// Each of `columns` results from `depth` numbers, which are a column of `from`. Either its rows or
// its columns lie together. `centers`, unless it is null, has a number to subtract in each column.
void reduce_columns(Reduction reduction, const Matrices& from, std::size_t depth,
                    std::size_t columns, const float* centers, float* to);

// The sum of some rows of `from`, each times its weight.
void blend_rows(const Matrices& from, std::span<const std::size_t> rows, const float* weights,
                std::size_t columns, float* to);

}  // namespace mezzo::kernels
