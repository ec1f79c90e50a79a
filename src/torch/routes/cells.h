#pragma once

// The state of an LSTM's or a GRU's cell is a long sum, and a gate close to 1 says how long it
// lasts. 16 bits hold neither. So only the products inside such a cell have 16 bits, and its gates
// and its state are fp32.

#include <cstddef>

namespace mezzo {

class Call;

// Whether that argument is the state of such a cell, which must not be rounded.
bool is_state_of_cell(const Call& call, std::size_t argument);

void run_cell(Call& call);

// For each op inside another. Returns whether it has run, as a cell's product or as the kernel in
// which a GPU computes the gates.
bool run_part_of_cell(Call& call);

}  // namespace mezzo
