#include "tune/run/probe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "core/formats.h"
#include "kernels/convert.h"

namespace mezzo::onnx {
namespace {

constexpr std::size_t kBuckets = 2048;
constexpr std::size_t kOffsets = 4096;

// Each block of a tensor takes its signs from another place in this table.
const std::array<float, kBuckets + kOffsets>& signs() {
  static const auto table = [] {
    std::array<float, kBuckets + kOffsets> all{};
    std::mt19937 random(1);
    // Scaled, so that sums of the largest floats stay finite.
    for (float& sign : all) sign = (random() & 1U) != 0 ? 0x1p-16F : -0x1p-16F;
    return all;
  }();
  return table;
}

}  // namespace

void Sketch::add(std::span<const float> values) {
  sums_.resize(std::min<std::size_t>(count_ + values.size(), kBuckets));
  while (!values.empty()) {
    const std::size_t first = count_ % kBuckets;
    const std::size_t size = std::min(kBuckets - first, values.size());
    const float* sign = &signs().at((count_ / kBuckets * 0x9E37'79B9'7F4A'7C15U >> 32U) % kOffsets);
    for (std::size_t i = 0; i < size; ++i) {
      const float value = values[i];
      sums_[first + i] += sign[first + i] * (std::abs(value) <= 0x1.fffffep127F ? value : 0);
    }
    count_ += size;
    values = values.subspan(size);
  }
}

std::optional<double> Sketch::distance_from(const Sketch& reference) const {
  if (count_ != reference.count_) {
    return std::nullopt;
  }
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < sums_.size(); ++i) {
    const double expected = reference.sums_[i];
    difference += (sums_[i] - expected) * (sums_[i] - expected);
    norm += expected * expected;
  }
  if (norm == 0) return difference == 0 ? std::optional(0.0) : std::nullopt;
  return std::sqrt(difference / norm);
}

void observe(std::span<const float> input, Dtype dtype, bool sketched, std::span<float> output,
             Observation& observation) {
  constexpr std::size_t kPiece = 1 << 13;    // Stays in the first cache between the steps.
  std::array<std::uint16_t, kPiece> narrow;  // NOLINT(*-member-init)
  for (std::size_t start = 0; start < input.size(); start += kPiece) {
    const std::size_t size = std::min(kPiece, input.size() - start);
    const kernels::ConstSpan piece = {.data = &input[start], .size = size};
    observation.extent = merged(observation.extent, kernels::extent_of(piece));
    if (dtype == Dtype::fp32) {
      std::copy_n(&input[start], size, &output[start]);
    } else {
      kernels::convert(piece, {.data = narrow.data(), .size = size, .dtype = dtype}, {});
      kernels::convert({.data = narrow.data(), .size = size, .dtype = dtype},
                       {.data = &output[start], .size = size}, {});
    }
  }
  if (sketched) observation.sketch.add(output);
  ++observation.visits;
}

bool overflows(const kernels::Extent& extent, Dtype dtype) {
  // Half a step past the largest number rounds up.
  const double largest = largest_finite(dtype);
  const double half_step = std::exp2(std::floor(std::log2(largest))) * unit_roundoff(dtype);
  return largest_magnitude(extent) >= largest + half_step;
}

}  // namespace mezzo::onnx
