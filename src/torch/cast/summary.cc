#include "torch/cast/summary.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <vector>

#include "core/formats.h"
#include "kernels/convert.h"

namespace mezzo {
namespace {

constexpr size_t kLanes = std::tuple_size_v<decltype(Summary::sketch)>;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// See Note [Masks]. In fp16 a mask ends at -65504, give or take a score.
constexpr int kMaskExponent = 26;
constexpr float kMask = -static_cast<float>(1 << kMaskExponent);
constexpr float kSaturatedMask = -6e4F;

// The chunk in fp32, with zeros after it up to a multiple of kLanes.
std::span<const float> widened_chunk(kernels::ConstSpan values, const kernels::Chunk& chunk,
                                     kernels::Scratch& scratch) {
  const size_t size = chunk.end - chunk.begin;
  const size_t padded = kernels::divide_up(size, kLanes) * kLanes;
  float* floats = scratch.floats(padded);
  const char* first = static_cast<const char*>(values.data) + (chunk.begin * size_of(values.dtype));
  kernels::convert({.data = first, .size = size, .dtype = values.dtype},
                   {.data = floats, .size = size}, {});
  std::fill(floats + size, floats + padded, 0.0F);
  return {floats, padded};
}

// A row of signs that depends only on its number.
const float* signs_of(size_t row) {
  constexpr int kBits = 12;
  static const std::vector<float> signs = [] {
    std::mt19937 generator(1);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed)
    std::vector<float> drawn((1 << kBits) + kLanes);
    for (float& sign : drawn) sign = generator() % 2 == 0 ? 1 : -1;
    return drawn;
  }();
  const std::uint64_t mixed = (row + 1) * 0x9e3779b97f4a7c15;
  return &signs[((mixed ^ (mixed >> 32)) * 0x9e3779b97f4a7c15) >> (64 - kBits)];
}

void count_exponents(std::span<const float> floats, bool has_masks, Summary& summary) {
  // By sign and exponent. Several tables, so that neighbours do not wait for one counter.
  std::array<std::array<std::int32_t, 512>, 4> tables{};
  for (size_t i = 0; i < floats.size(); i += tables.size()) {
    for (size_t j = 0; j < tables.size(); ++j) {
      ++tables[j][std::bit_cast<std::uint32_t>(floats[i + j]) >> 23];
    }
  }
  std::int64_t not_finite = 0;
  for (const auto& table : tables) {
    for (size_t e = 0; e < summary.exponents.size(); ++e) {
      const bool is_mask =
          has_masks && static_cast<int>(e) + Summary::kLowestExponent >= kMaskExponent;
      summary.exponents[e] += table[e] + (is_mask ? 0 : table[256 + e]);
    }
    not_finite += table[255] + table[511];
  }
  if (summary.exponents[0] > 0) summary.zeros = std::ranges::count(floats, 0.0F);
  if (not_finite > 0) summary.minus_infinities = std::ranges::count(floats, -kInfinity);
  summary.exponents[0] -= summary.zeros;
  summary.broken = not_finite - summary.minus_infinities;
}

void sketch_rows(std::span<const float> floats, size_t first_row, bool has_masks,
                 Summary& summary) {
  const float mask = has_masks ? kMask : -kInfinity;
  const float saturated = has_masks ? kSaturatedMask : -kInfinity;
  std::array<float, kLanes> sums{};
  std::array<float, kLanes> peaks{};
  for (size_t row = 0; row < floats.size() / kLanes; ++row) {
    const float* signs = signs_of(first_row + row);
#pragma omp simd
    for (size_t i = 0; i < kLanes; ++i) {
      const float value = floats[(row * kLanes) + i];
      const float finite = value < kInfinity ? value : 0;
      const float magnitude = std::abs(finite > mask ? finite : 0);
      sums[i] += signs[i] * (finite > saturated ? finite : 0);
      peaks[i] = magnitude > peaks[i] ? magnitude : peaks[i];
    }
  }
  std::ranges::copy(sums, summary.sketch.begin());
  summary.largest = std::ranges::max(peaks);
}

template <class Result, class Measure>
std::vector<Result> by_chunk(size_t size, const kernels::Threads& threads, const Measure& measure) {
  std::vector<Result> results(kernels::divide_up(size, kernels::kChunkSize));
  kernels::for_each_chunk(
      threads, size, [&](const kernels::Chunk& chunk) { results[chunk.number] = measure(chunk); });
  return results;
}

}  // namespace

double Summary::norm() const {
  double squares = 0;
  for (const double sum : sketch) squares += sum * sum;
  return std::sqrt(squares);
}

double Summary::error_from(const Summary& reference, double scale) const {
  if (broken > reference.broken) return std::numeric_limits<double>::infinity();
  double squares = 0;
  for (size_t i = 0; i < kLanes; ++i) {
    squares += std::pow((sketch[i] / scale) - reference.sketch[i], 2);
  }
  return reference.norm() == 0 ? 0 : std::sqrt(squares) / reference.norm();
}

double Summary::underflow(Dtype format, double scale) const {
  const double rounding = smallest_normal(format) * unit_roundoff(format) / std::numbers::sqrt3;
  double lost = 0;
  double all = 0;
  for (size_t e = 0; e < exponents.size(); ++e) {
    if (exponents[e] == 0) continue;
    const auto count = static_cast<double>(exponents[e]);
    const double magnitude = std::ldexp(1.5 * scale, static_cast<int>(e) + kLowestExponent);
    all += count * magnitude * magnitude;
    if (magnitude < smallest_normal(format)) {
      lost += count * std::pow(std::min(magnitude, rounding), 2);
    }
  }
  return all == 0 ? 0 : std::sqrt(lost / all);
}

Summary summarize(kernels::ConstSpan values, bool has_masks, const kernels::Threads& threads) {
  const auto measure = [&](const kernels::Chunk& chunk) {
    kernels::Scratch scratch;
    const std::span<const float> floats = widened_chunk(values, chunk, scratch);
    Summary part;
    count_exponents(floats, has_masks, part);
    sketch_rows(floats, chunk.begin / kLanes, has_masks, part);
    part.zeros -= static_cast<std::int64_t>(floats.size() - (chunk.end - chunk.begin));
    return part;
  };
  Summary all = {.size = static_cast<std::int64_t>(values.size)};
  for (const Summary& part : by_chunk<Summary>(values.size, threads, measure)) {
    std::ranges::transform(all.exponents, part.exponents, all.exponents.begin(), std::plus());
    std::ranges::transform(all.sketch, part.sketch, all.sketch.begin(), std::plus());
    all.zeros += part.zeros;
    all.broken += part.broken;
    all.minus_infinities += part.minus_infinities;
    all.largest = std::max(all.largest, part.largest);
  }
  return all;
}

Distance distance(kernels::ConstSpan values, double scale, kernels::ConstSpan reference,
                  bool has_masks, const kernels::Threads& threads) {
  const auto measure = [&, inverse = 1 / scale,
                        mask = has_masks ? kMask : -kInfinity](const kernels::Chunk& chunk) {
    std::array<kernels::Scratch, 2> scratch;
    const std::span<const float> ours = widened_chunk(values, chunk, scratch[0]);
    const std::span<const float> theirs = widened_chunk(reference, chunk, scratch[1]);
    double difference = 0;
    double own = 0;
    double other = 0;
#pragma omp simd reduction(+ : difference, own, other)
    for (size_t i = 0; i < ours.size(); ++i) {
      const float value = ours[i];
      const float wanted = theirs[i];
      const double a = (wanted > mask ? value : 0.0F) * inverse;
      const double b = wanted > mask ? wanted : 0.0F;
      difference += (a - b) * (a - b);
      own += a * a;
      other += b * b;
    }
    return Distance{.difference = difference, .values = own, .reference = other};
  };
  Distance all;
  for (const Distance& part : by_chunk<Distance>(values.size, threads, measure)) {
    all.difference += part.difference;
    all.values += part.values;
    all.reference += part.reference;
  }
  return all;
}

}  // namespace mezzo
