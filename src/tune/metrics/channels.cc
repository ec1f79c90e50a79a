// Metrics of an array's channels and rows.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "onnx/io/elements.h"
#include "tune/metrics/distance.h"

namespace mezzo::onnx {
namespace {

using Row = std::span<double>;

// Fewer numbers than this can all be near zero, or whole, by chance.
constexpr std::size_t kSmallestChannel = 4;

struct Channel {
  double count = 0;
  double squared_norm = 0;
  double squared_difference = 0;
  double changed = 0;
  double lowest = HUGE_VAL;
  double highest = -HUGE_VAL;
  bool whole = true;

  void add(double expected, double actual) {
    if (!std::isfinite(expected)) return;
    ++count;
    squared_norm += expected * expected;
    squared_difference += (actual - expected) * (actual - expected);
    changed += actual != expected ? 1 : 0;
    lowest = std::min(lowest, expected);
    highest = std::max(highest, expected);
    whole = whole && expected == std::trunc(expected);
  }
};

// From four axes on, an array is taken for images. Their channels come second, unless the last axis
// is short or follows a square.
bool has_channels_last(const std::vector<std::int64_t>& shape) {
  constexpr std::int64_t kSmallestImage = 16;
  if (shape.size() < 4) return true;
  const auto last = std::span(shape).last(3);
  return last[2] != last[1] && (last[2] < kSmallestImage || last[1] == last[0]);
}

bool has_channels(const std::vector<std::int64_t>& shape, std::size_t axis) {
  return shape.size() < 4 || axis < 2 || (axis + 1 == shape.size() && has_channels_last(shape));
}

// The whole array comes first.
std::vector<Channel> channels_of(const Array& expected, const Array& actual, std::size_t smallest) {
  const std::vector<double> wanted = expected.numbers();
  const std::vector<double> got = actual.numbers();
  std::vector<Channel> channels(1);
  for (std::size_t i = 0; i < wanted.size(); ++i) channels[0].add(wanted[i], got[i]);
  std::size_t inner = wanted.size();
  for (std::size_t axis = 0; axis < expected.shape.size() && inner > 0; ++axis) {
    const auto size = static_cast<std::size_t>(expected.shape[axis]);
    inner /= size;
    if (size == 1 || wanted.size() / size < smallest || !has_channels(expected.shape, axis))
      continue;
    channels.resize(channels.size() + size);
    for (std::size_t i = 0; i < wanted.size();) {
      for (Channel& channel : std::span(channels).last(size)) {
        for (const std::size_t end = i + inner; i < end; ++i) channel.add(wanted[i], got[i]);
      }
    }
  }
  return channels;
}

struct Rows {
  std::vector<double> numbers;
  std::size_t width = 1;
};

Rows as_they_lie(const Array& array) {
  return {.numbers = array.numbers(), .width = row_length(array)};
}

// One row for each place, with a score for each class. A single score is one of two classes.
Rows by_class(const Array& array, bool probabilities) {
  const std::vector<double> numbers = array.numbers();
  const auto shape = std::span(array.shape);
  const std::size_t axis = has_channels_last(array.shape) ? shape.size() - 1 : 1;
  const std::size_t classes = shape.empty() ? 1 : shape[axis];
  const std::size_t pitch = shape.empty() ? 1 : count_of(shape.subspan(axis + 1));
  Rows rows = {.width = std::max<std::size_t>(classes, 2)};
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const std::size_t place = i / classes;
    const double score =
        numbers[(((place / pitch * classes) + (i % classes)) * pitch) + (place % pitch)];
    rows.numbers.push_back(score);
    if (classes == 1) rows.numbers.push_back(probabilities ? 1 - score : 0);
  }
  return rows;
}

// What `measure` says of each pair of rows.
std::vector<double> over_rows(Rows expected, Rows actual, const auto& measure) {
  std::vector<double> results;
  for (std::size_t at = 0; at < expected.numbers.size(); at += expected.width) {
    results.push_back(measure(Row(expected.numbers).subspan(at, expected.width),
                              Row(actual.numbers).subspan(at, expected.width)));
  }
  if (results.empty()) results.push_back(0);
  return results;
}

std::vector<double> over_classes(const Array& expected, const Array& actual, const auto& measure) {
  const auto is_probability = [](double score) { return score >= 0 && score <= 1; };
  const bool probabilities = std::ranges::all_of(expected.numbers(), is_probability);
  return over_rows(by_class(expected, probabilities), by_class(actual, probabilities), measure);
}

double mean(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

double dot(Row a, Row b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return std::isfinite(x) ? x * y : 0; });
}

bool holds_probabilities(Row row) {
  return std::ranges::min(row) >= 0 && std::abs(std::reduce(row.begin(), row.end()) - 1) < 1e-3;
}

void to_log_probabilities(Row row, bool from_probabilities) {
  constexpr double kLeast = 0x1p-24;  // What fp16 can tell from zero.
  if (from_probabilities) {
    for (double& value : row) value = std::log(std::max(value, kLeast));
  }
  const double largest = std::ranges::max(row);
  double sum = 0;
  for (const double value : row) sum += std::exp(value - largest);
  for (double& value : row) value -= largest + std::log(sum);
}

}  // namespace

double channel_distance(const Array& expected, const Array& actual, double floor) {
  const std::vector<Channel> channels = channels_of(expected, actual, kSmallestChannel);
  const Channel& all = channels.front();
  const double least =
      floor * floor * (all.squared_norm > 0 ? std::min(1.0, all.squared_norm / all.count) : 1);
  double worst = 0;
  for (const Channel& channel : channels) {
    if (channel.count == 0) continue;
    const double norm = std::max(channel.squared_norm, least * channel.count);
    worst = std::max(worst, channel.squared_difference / norm);
  }
  return std::sqrt(worst);
}

double changed_ids(const Array& expected, const Array& actual, bool known) {
  constexpr double kAlwaysWhole = 0x1p23;
  const auto channels = channels_of(expected, actual, known ? 1 : kSmallestChannel);
  if (channels.front().whole && !known) return 0;
  double worst = 0;
  for (const Channel& channel : channels) {
    // A probability that has saturated is whole too.
    const bool ids = channel.highest > 1 && channel.highest < kAlwaysWhole &&
                     (known || channel.lowest < channel.highest);
    if (channel.whole && ids) worst = std::max(worst, channel.changed / channel.count);
  }
  return worst;
}

double cosine_distance(const Array& expected, const Array& actual) {
  return std::ranges::max(over_rows(as_they_lie(expected), as_they_lie(actual), [](Row a, Row b) {
    const double norms = std::sqrt(dot(a, a) * dot(b, b));
    if (norms == 0) return dot(a, a) == dot(b, b) ? 0.0 : 1.0;
    return std::max(0.0, 1 - (dot(a, b) / norms));
  }));
}

double top1_distance(const Array& expected, const Array& actual) {
  return mean(over_classes(expected, actual, [](Row a, Row b) {
    return a[std::ranges::max_element(b) - b.begin()] < std::ranges::max(a) ? 1.0 : 0.0;
  }));
}

double kl_divergence(const Array& expected, const Array& actual) {
  return mean(over_classes(expected, actual, [](Row a, Row b) {
    const bool probabilities = holds_probabilities(a);
    to_log_probabilities(a, probabilities);
    to_log_probabilities(b, probabilities);
    double divergence = 0;
    for (std::size_t i = 0; i < a.size(); ++i)
      divergence += std::isfinite(a[i]) ? std::exp(a[i]) * (a[i] - b[i]) : 0;
    return std::max(0.0, divergence);
  }));
}

}  // namespace mezzo::onnx
