// Two waveforms are compared by the loudness of their bands over time, which does not depend on
// phase. Dynamic time warping pairs the frames, so one sound may last longer than the other.

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <numbers>
#include <span>

#include "tune/metrics/distance.h"

namespace mezzo::onnx {
namespace {

constexpr std::size_t kWindow = 1024;
constexpr std::size_t kHop = 256;
constexpr std::size_t kBands = 32;

// How many frames the pairing may stray, beyond the difference of the lengths.
constexpr std::int64_t kSlack = 16;

using Frame = std::array<double, kBands>;
using Spectrum = std::array<std::complex<double>, kWindow>;

std::complex<double> root_of_unity(std::size_t power) {
  static const Spectrum roots = [] {
    Spectrum all;
    for (std::size_t i = 0; i < kWindow; ++i)
      all.at(i) = std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(i) / kWindow);
    return all;
  }();
  return roots.at(power);
}

// Stockham's form of the fast Fourier transform, which needs no reordering.
Spectrum transformed(Spectrum from) {
  Spectrum to;
  for (std::size_t half = kWindow / 2, stride = 1; half > 0; half /= 2, stride *= 2) {
    for (std::size_t i = 0; i < kWindow / 2; ++i) {
      const std::size_t block = i / stride * stride;
      const auto [a, b] = std::pair(from.at(i), from.at(i + (kWindow / 2)));
      to.at(i + block) = a + b;
      to.at(i + block + stride) = (a - b) * root_of_unity(block);
    }
    std::swap(from, to);
  }
  return from;
}

// The bands widen with the frequency, much as the ear's do.
std::vector<Frame> frames_of(std::span<const double> wave) {
  std::vector<Frame> frames((wave.size() / kHop) + 1);
  for (std::size_t index = 0; index < frames.size(); ++index) {
    Spectrum spectrum;
    for (std::size_t i = 0; i < kWindow; ++i) {
      const std::size_t place = (index * kHop) + i - (kWindow / 2);  // Wraps before the start.
      const double hann = (1 - root_of_unity(i).real()) / 2;
      spectrum.at(i) = place < wave.size() ? hann * wave[place] : 0;
    }
    spectrum = transformed(spectrum);
    for (std::size_t bin = 0; bin < kWindow / 2; ++bin) {
      const double band = kBands * std::sqrt(2.0 * static_cast<double>(bin) / kWindow);
      frames[index].at(static_cast<std::size_t>(band)) += std::norm(spectrum.at(bin));
    }
    for (double& band : frames[index]) band = std::sqrt(band);
  }
  return frames;
}

double squared_distance(const Frame& a, const Frame& b) {
  double sum = 0;
  for (std::size_t i = 0; i < kBands; ++i) sum += (a.at(i) - b.at(i)) * (a.at(i) - b.at(i));
  return sum;
}

double warped_distance(const std::vector<Frame>& expected, const std::vector<Frame>& actual) {
  const std::int64_t longer = std::ssize(actual) - std::ssize(expected);
  // The least cost of a pairing that ends at each frame of `actual`, after one for none.
  std::vector<double> before(actual.size() + 1, HUGE_VAL);
  before[0] = 0;
  double norm = 0;
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    std::vector<double> now(before.size(), HUGE_VAL);
    const std::int64_t last = std::min(i + std::max(longer, {}) + kSlack, std::ssize(actual) - 1);
    for (std::int64_t j = std::max(i + std::min(longer, {}) - kSlack, {}); j <= last; ++j) {
      now[j + 1] =
          squared_distance(expected[i], actual[j]) + std::min({before[j], before[j + 1], now[j]});
    }
    before = std::move(now);
    norm += squared_distance(expected[i], {});
  }
  return std::sqrt(before.back() / (norm > 0 ? norm : 1));
}

}  // namespace

double spectral_distance(const Array& expected, const Array& actual) {
  const std::vector<double> wanted = expected.numbers();
  const std::vector<double> got = actual.numbers();
  if (wanted.empty() || got.empty()) return wanted.size() == got.size() ? 0 : HUGE_VAL;
  const std::size_t rows = wanted.size() / row_length(expected);
  if (rows != got.size() / row_length(actual)) return HUGE_VAL;
  double worst = 0;
  for (std::size_t row = 0; row < rows; ++row) {
    const auto frames = [&](std::span<const double> all) {
      return frames_of(all.subspan(row * all.size() / rows, all.size() / rows));
    };
    const double error = warped_distance(frames(wanted), frames(got));
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  return worst;
}

}  // namespace mezzo::onnx
