#pragma once

// Any formula of elementwise operations, in fp32 and in one pass over memory.
//
// Note [A machine with one register]
// A formula becomes instructions for a machine whose one register is a strip of several vectors.
// Each instruction combines it with at most one operand from memory. The strip stays in the CPU's
// own registers from the first instruction to the last, and is wide enough to repay interpreting.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace mezzo::kernels {

// Of the operands a, b and c. Truth is 1 or 0.
enum class Operation : std::uint8_t {
  round,  // To bf16.
  absolute,
  floor,
  ceiling,
  is_nan,
  square_root,
  exp,
  log,
  erf,
  sigmoid,
  tanh,
  sine,
  cosine,
  softplus,
  add,
  subtract,
  multiply,
  divide,
  power,
  max,  // NaN if either is.
  min,
  leaky_relu,  // a, or a * b if a is negative.
  equal,
  less,
  less_or_equal,
  select,  // a ? b : c
};

// Whether the last bit of an operand can change its result by a whole step.
constexpr bool decides(Operation operation) {
  using enum Operation;
  return operation == floor || operation == ceiling || operation == equal || operation == less ||
         operation == less_or_equal;
}

enum class Storage : std::uint8_t { fp32, bf16, boolean };

// A matrix that a formula loads or stores. Strides count elements; a zero stride repeats.
struct Plane {
  Storage storage = Storage::fp32;
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;  // One that is stored has its columns together.
};

// What a formula is built from. Its operands are earlier terms.
struct Term {
  enum class Kind : std::uint8_t { number, load, apply, store };

  Kind kind = Kind::apply;
  Operation operation = Operation::round;
  std::array<std::uint8_t, 3> operands = {};  // Those that it lacks repeat the first.
  std::uint8_t plane = 0;
  float number = 0;
};

inline constexpr std::size_t kMostTerms = 128;
inline constexpr std::size_t kMostPlanes = 24;

struct Instruction {
  enum class Does : std::uint8_t { apply, move, affine, clamp, keep, store, sigmoid, erf };
  enum class From : std::uint8_t { nowhere, number, slot, plane };

  // The commonest instructions have a code for each way of reading their operand, so that one jump
  // decodes them. Any other has the code of what it does.
  enum class Quick : std::uint8_t { move, add, subtract, multiply, store };
  enum class Reading : std::uint8_t { fp32, bf16, same_fp32, same_bf16, slot };
  static constexpr std::uint8_t code_of(Does does) { return static_cast<std::uint8_t>(does); }
  static constexpr std::uint8_t code_of(Quick quick, Reading reading) {
    return 8 + (5 * static_cast<int>(quick)) + static_cast<int>(reading);
  }

  Does does = Does::apply;
  Operation operation = Operation::round;
  From from = From::nowhere;               // Its second operand.
  bool swaps = false;                      // The register is the second, and that one the first.
  std::uint8_t place = 0;                  // The slot or the plane that it reads or writes.
  std::uint8_t condition = 0;              // The slot that `select` tests.
  std::array<std::uint8_t, 2> codes = {};  // For a strip along a row, and for one down a column.
  std::array<float, 2> numbers = {};
  Plane plane;
};

class Formula {
 public:
  Formula(std::span<const Term> terms, std::span<const Plane> planes);

  // Over the first `rows` by `columns` of each plane, which `data` points to. With bf16
  // instructions, a subnormal number is stored in bf16 as zero.
  void evaluate(std::span<void* const> data, std::size_t rows, std::size_t columns) const;

 private:
  std::vector<Instruction> instructions_;
};

}  // namespace mezzo::kernels
