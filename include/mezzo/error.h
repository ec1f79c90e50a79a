#pragma once

#include <stdexcept>

namespace mezzo {

// A bad argument, policy or checkpoint. The call that throws it has changed nothing.
class InputError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Training cannot go on as written: a banned op, an unscaled backward pass, a loss that stays NaN.
class TrainingError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace mezzo
