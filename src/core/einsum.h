#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

namespace mezzo {

// Whether every index of an einsum's inputs is in its output too, as in an outer product. Without
// an arrow, the output has the indices that occur once.
inline bool sums_nothing(std::string_view equation) {
  const std::size_t arrow = equation.find("->");
  const std::string_view inputs = equation.substr(0, arrow);
  return std::ranges::all_of(inputs, [&](char label) {
    if (arrow != std::string_view::npos) {
      return label == ',' || label == ' ' || equation.find(label, arrow) != std::string_view::npos;
    }
    return std::isalpha(static_cast<unsigned char>(label)) == 0 ||
           std::ranges::count(inputs, label) == 1;
  });
}

}  // namespace mezzo
