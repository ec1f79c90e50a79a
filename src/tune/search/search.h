#pragma once

// Finds what to move to fp32 so that an error is within a tolerance and the most work keeps 16
// bits.
//
// Independent rounding errors add as squares, so each block of the model has a share of the error.
//   1. The nodes that are no products form one block. The products are parted into those after
//      which a run shows the error growing, and the rest; that is repeated on the rest.
//   2. Choose the blocks to move: those with the most error for their work, until the rest fit.
//   3. Halve the chosen block with the most work, run one half alone in 16 bits to learn its
//      share, and go back to 2. Culprits are cornered in a number of runs that is logarithmic.
//   4. Shares are only estimates. So put all nodes in the order of step 2, and find by running
//      whole plans how many of them have to move.
//   5. If runs are left, try to take back each moved product by itself.

#include <functional>
#include <span>
#include <vector>

namespace mezzo::onnx {

struct Unit {
  double work = 0;
  bool product = false;
};

// Each returns the error when the units that `low` marks have 16 bits.
struct Trials {
  std::function<double(const std::vector<bool>& low)> measure;
  // The best plan among those that were passed to this is the search's result.
  std::function<double(const std::vector<bool>& low)> propose;
  // Whether the last run showed the error growing just after this unit.
  std::function<bool(std::size_t unit)> suspects = [](std::size_t) { return false; };
};

// `error` is that of all units in 16 bits. Makes at most `runs` trials.
void search(std::span<const Unit> units, double error, double tolerance, int runs,
            const Trials& trials);

}  // namespace mezzo::onnx
