#pragma once

// An embedding's gradient has few rows that are not zero. If a tied output layer has already given
// the table a dense gradient, autograd can add those rows to it as a sparse tensor, in place. Both
// functions are for a node that autograd is running, and name one of its inputs.

#include <cstddef>

namespace mezzo {

void note_dense_gradient(std::size_t input);

bool has_dense_gradient(std::size_t input);

}  // namespace mezzo
