#include "tune/metrics/distance.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/extent.h"
#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Tally {
  double squared_difference = 0;
  double squared_norm = 0;
  double differing = 0;
  double counted = 0;

  [[nodiscard]] double error() const {
    if (std::isinf(squared_difference)) return kInfinity;
    return std::max(std::sqrt(squared_difference / (squared_norm > 0 ? squared_norm : 1)),
                    differing / std::max(1.0, counted));
  }
};

template <class Number>
void add_floating(std::span<const Number> expected, std::span<const Number> actual, Tally& tally) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const Number wanted = expected[i];
    const Number got = actual[i];
    if (std::isfinite(wanted) && std::isfinite(got)) {
      const double difference = static_cast<double>(got) - wanted;
      tally.squared_difference += difference * difference;
      tally.squared_norm += static_cast<double>(wanted) * wanted;
    } else if (wanted != got && !(std::isnan(wanted) && std::isnan(got))) {
      tally.squared_difference = kInfinity;
    }
  }
}

void add_exact(const Array& expected, const Array& actual, Tally& tally) {
  const std::size_t step = std::max<std::size_t>(1, element_bits(expected.type) / 8);
  for (std::size_t at = 0; at < expected.bytes.size(); at += step) {
    tally.differing += expected.bytes.compare(at, step, actual.bytes, at, step) != 0 ? 1 : 0;
    ++tally.counted;
  }
  for (std::size_t i = 0; i < expected.strings.size(); ++i) {
    tally.differing += expected.strings[i] != actual.strings[i] ? 1 : 0;
    ++tally.counted;
  }
}

}  // namespace

double distance(const Arrays& expected, const Arrays& actual) {
  if (expected.size() != actual.size()) return kInfinity;
  Tally tally;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (expected[i].type != actual[i].type || expected[i].shape != actual[i].shape)
      return kInfinity;
    if (is_floating(expected[i].type)) {
      add_floating<double>(expected[i].numbers(), actual[i].numbers(), tally);
    } else {
      add_exact(expected[i], actual[i], tally);
    }
  }
  return tally.error();
}

double distance(std::span<const float> expected, std::span<const float> actual) {
  Tally tally;
  add_floating(expected, actual, tally);
  return tally.error();
}

std::size_t row_length(const Array& array) {
  const auto last = std::ranges::find_if(array.shape.rbegin(), array.shape.rend(),
                                         [](std::int64_t size) { return size != 1; });
  return last == array.shape.rend() ? 1 : *last;
}

bool has_numbers(const Arrays& arrays) {
  return std::ranges::any_of(arrays, [](const Array& array) {
    const auto count = static_cast<std::size_t>(count_of(array.shape));
    if (array.type != element::kFloat) return count > 0;
    return kernels::extent_of({.data = array.bytes.data(), .size = count}).finite > 0;
  });
}

}  // namespace mezzo::onnx
