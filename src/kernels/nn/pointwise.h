#pragma once

// Any formula of elementwise operations, in fp32 and in one pass over memory. It is worked out for
// a block at a time, which is small enough for the L1 cache and large enough to repay interpreting.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "mezzo/dtype.h"

namespace mezzo::kernels {

// Of the operands a, b and c. Truth is 1 or 0, and NaN passes through all but `select`.
enum class Operation : std::uint8_t {
  load,
  store,
  round,  // To bf16.
  add,
  subtract,
  multiply,
  divide,
  power,
  max,  // a, or b if that is larger.
  min,
  leaky_relu,  // a, or a * b if a is negative.
  select,      // a ? b : c
  is_nan,
  square_root,
  erf,
  sigmoid,
  tanh,
};

// A matrix that a formula loads or stores. Strides count elements; a zero stride repeats.
struct Plane {
  void* data = nullptr;
  Dtype dtype = Dtype::fp32;
  bool is_boolean = false;  // One byte each, whatever `dtype` says.
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;  // One that is stored has its columns together.
};

// Each method returns the number of its result, which later ones take as an operand.
class Formula {
 public:
  struct Instruction {
    Operation operation = Operation::load;
    std::array<std::size_t, 3> operands = {};  // Those that it lacks repeat the first.
    std::size_t plane = 0;
    std::size_t slot = 0;  // The block of memory that gets its result.
  };

  std::size_t load(std::size_t plane);
  std::size_t apply(Operation operation, std::span<const std::size_t> operands);
  void store(std::size_t result, std::size_t plane);

  // Lets results share slots. Must come last.
  void finish();

  // Over the first `rows` by `columns` of each plane.
  void evaluate(std::span<const Plane> planes, std::size_t rows, std::size_t columns) const;

 private:
  std::vector<Instruction> instructions_;
  std::size_t slots_ = 0;
};

}  // namespace mezzo::kernels
