#pragma once

// What has to be known about an op to keep values that 16 bits cannot hold.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace c10 {
struct FunctionSchema;
}

namespace mezzo {

// What an argument that is usually a plain number means to its op.
enum class Meaning : std::uint8_t {
  fill,  // It is written as it is. Past the format's range it means "as far as it goes".
  lower_bound,
  upper_bound,
  term,
  factor,  // Or a divisor.
  margin,  // The distance to keep from 0 and from 1.
};

struct NumberArgument {
  std::size_t index = 0;
  Meaning meaning = Meaning::fill;
};

// The ops that need more care than their class gives them.
enum class Kind : std::uint8_t {
  other,
  sum,
  difference,
  product,  // Element by element.
  interpolation,
  sum_with_product,  // Its first argument is added to a matrix product.
  softmax,
  dropout,
  gated_cell,  // Its second argument is a state that passes by its products.
  wave,
  running_sum,
  draw_in_place,
  // No policy casts the following ones: the caller chooses their type.
  steps,
  constant,
  draw,
  conversion,
  copy,
  sparse_sum,  // It adds up the entries of a sparse tensor that have the same place.
};

constexpr bool has_chosen_type(Kind kind) { return kind >= Kind::steps; }

struct ValueFacts {
  Kind kind = Kind::other;
  std::vector<NumberArgument> numbers;
  bool passes_hints = false;    // A mask or positions are still that after it.
  bool bears_rounding = false;  // Its gradient is not large where its input is close to 0 or 1.
  bool bears_bf16 = false;      // The same, unless the input may have underflowed.
};

// `name` is the op's name in the policy.
ValueFacts value_facts_about(const c10::FunctionSchema& schema, std::string_view name,
                             std::string_view family);

}  // namespace mezzo
