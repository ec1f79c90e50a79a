#include "tune/search/search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace mezzo::onnx {
namespace {

constexpr int kRuns = 28;

struct Outcome {
  int moved = std::numeric_limits<int>::max();  // In the best plan that passed.
  int runs = 0;
};

// Equal products, whose errors add as squares, against a tolerance of 1.
Outcome search_among(const std::vector<double>& errors) {
  Outcome outcome;
  const auto error_of = [&](const std::vector<bool>& low) {
    double squares = 0;
    for (std::size_t i = 0; i < errors.size(); ++i) squares += low[i] ? errors[i] * errors[i] : 0;
    return std::sqrt(squares);
  };
  const auto measure = [&](const std::vector<bool>& low) {
    ++outcome.runs;
    return error_of(low);
  };
  const auto propose = [&](const std::vector<bool>& low) {
    const auto moved = static_cast<int>(std::ranges::count(low, false));
    if (error_of(low) <= 1) outcome.moved = std::min(outcome.moved, moved);
    return measure(low);
  };
  search(std::vector<Unit>(errors.size(), {.work = 1, .product = true}),
         error_of(std::vector(errors.size(), true)), 1, kRuns,
         {.measure = measure, .propose = propose});
  EXPECT_LE(outcome.runs, kRuns);
  return outcome;
}

TEST(Search, CornersOneCulpritWhereverItIs) {
  for (const double culprit : {3.0, std::numeric_limits<double>::infinity()}) {
    for (std::size_t place = 0; place < 100; ++place) {
      std::vector<double> errors(100, 0.01);
      errors[place] = culprit;
      EXPECT_EQ(search_among(errors).moved, 1) << place;
    }
  }
}

TEST(Search, MovesLittleMoreThanAnEvenErrorNeeds) {
  // 44 of these are within the tolerance.
  EXPECT_LE(search_among(std::vector<double>(100, 0.15)).moved, 60);
}

TEST(Search, FindsTheOneHarmlessUnitAmongFew) {
  EXPECT_EQ(search_among({5, 5, 0.1, 5, 5}).moved, 4);
}

}  // namespace
}  // namespace mezzo::onnx
