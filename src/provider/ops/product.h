#pragma once

// What MatMul and Conv have in common: packing, tiles and tasks. See Note [Rows and runs].

#include <vector>

#include "provider/program/fusion.h"

namespace mezzo::provider {

// From matrices of the shape [..., depth, columns], to [..., their packed size].
Tensor packed(Planner& planner, const Tensor& matrices);

struct Product {
  Shape sizes;  // Of the result, whose last axis has the columns of all the groups.

  Tensor rows;                      // In bf16. Its elements are the first of each row...
  std::optional<RowStream> stream;  // ...unless this gives them, one after the other.
  std::vector<std::size_t> runs = {0};
  std::size_t run_length = 0;
  std::size_t row_size = 0;  // How many numbers each row adds to those that the last one read.

  Tensor right;  // Packed: a matrix for each group, or for each `period` rows.
  std::size_t period = 0;
  bool is_weight = false;  // So it is unlikely to be in a cache.

  std::size_t groups = 1;
  std::size_t group_stride = 0;  // In the rows.
};

Source source_of(Planner& planner, Product product);

}  // namespace mezzo::provider
