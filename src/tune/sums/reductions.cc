// Sums that are no products: of windows, and along axes.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/gemm/narrow.h"
#include "onnx/io/elements.h"
#include "onnx/plan/sums.h"
#include "tune/sums/narrow_sums.h"
#include "tune/sums/windows.h"

namespace mezzo::onnx {
namespace {

using Index = std::int64_t;
using kernels::round_to_fp16;

struct Reduction {
  Words ops;
  float (*term)(float);
  float (*finish)(float sum, float count);
};

float as_it_is(float x) { return x; }
float square(float x) { return round_to_fp16(x * x); }
float total(float sum, float /*count*/) { return sum; }
float logarithm(float sum, float /*count*/) { return std::log(sum); }

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kReductions = std::to_array<Reduction>({
    {"ReduceSum", as_it_is, total},
    {"GlobalAveragePool ReduceMean", as_it_is,
     [](float sum, float count) { return sum / round_to_fp16(count); }},
    {"ReduceL1", [](float x) { return std::abs(x); }, total},
    {"ReduceL2", square, [](float sum, float) { return std::sqrt(sum); }},
    {"ReduceSumSquare", square, total},
    {"ReduceLogSum", as_it_is, logarithm},
    {"ReduceLogSumExp", [](float x) { return round_to_fp16(std::exp(x)); }, logarithm},
});
// NOLINTEND(modernize-use-designated-initializers)

float add_up(std::span<float> terms, const Summation& summation) {
  if (summation.step >= std::ssize(terms))
    return round_to_fp16(static_cast<float>(std::accumulate(terms.begin(), terms.end(), 0.0)));
  constexpr int kLongestForOneLane = 127;
  const bool is_long = std::ssize(terms) > std::min(summation.lanes, kLongestForOneLane);
  return kernels::sum_in_fp16(terms, is_long ? summation.lanes : 1);
}

// The places of the elements whose indices are zero on all axes but those that `wanted` picks.
std::vector<Index> places_along(const Shape& shape, const auto& wanted) {
  std::vector<Index> places = {0};
  Index pitch = 1;
  for (Index axis = std::ssize(shape) - 1; axis >= 0; pitch *= shape[axis--]) {
    const Index inner = std::ssize(places);
    for (Index i = inner; wanted(axis) && i < inner * shape[axis]; ++i)
      places.push_back(places[i - inner] + pitch);
  }
  return places;
}

// Calls `visit(number, start, offsets, terms)` for each line of numbers along `axes`, or along all
// axes if there are none. `terms` is room for one line.
void for_each_line(const SumJob& job, const std::vector<Index>& axes, const auto& visit) {
  const Shape& shape = job.operands.first.shape;
  const auto summed = [&](Index axis) {
    return axes.empty() || std::ranges::count(axes, axis) > 0 ||
           std::ranges::count(axes, axis - std::ssize(shape)) > 0;
  };
  const std::vector<Index> offsets = places_along(shape, summed);
  const std::vector<Index> starts = places_along(shape, std::not_fn(summed));
  kernels::for_each_row(job.threads, starts.size(), offsets.size(), [&](std::size_t line) {
    kernels::Scratch scratch;
    visit(line, starts[line], offsets, std::span(scratch.floats(offsets.size()), offsets.size()));
  });
}

std::vector<Index> axes_from(Index first, const Shape& shape) {
  if (first < 0) first += std::ssize(shape);
  std::vector<Index> axes(shape.size() - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace

void emulate_reduction(const SumJob& job) {
  const Node& node = *job.node;
  const Operands::Tensor& input = job.operands.first;
  if (count_of(input.shape) == count_of(job.operands.exact.shape)) return;
  const Reduction& reduction =
      *std::ranges::find_if(kReductions, [&](const auto& row) { return is_any_of(node, row.ops); });
  auto axes = job.operands.axes.empty() ? integers_of(node, "axes") : job.operands.axes;
  if (is_any_of(node, "GlobalAveragePool")) axes = axes_from(2, input.shape);
  for_each_line(job, axes, [&](std::size_t line, Index start, const auto& offsets, auto terms) {
    for (std::size_t i = 0; i < terms.size(); ++i)
      terms[i] = reduction.term(input.data[start + offsets[i]]);
    job.result[line] =
        reduction.finish(add_up(terms, job.summation), static_cast<float>(terms.size()));
  });
}

// The exact result tells the terms, of which the largest is 1.
void emulate_softmax(const SumJob& job) {
  const auto axis = static_cast<Index>(number_of(*job.node, "axis").value_or(-1));
  const auto axes =
      spans_later_axes(*job.node) ? axes_from(axis, job.operands.first.shape) : std::vector{axis};
  for_each_line(job, axes, [&](std::size_t, Index start, const auto& offsets, auto terms) {
    Summation summation = job.summation;
    if (summation.vectorized) {
      const bool is_alone = std::ssize(terms) == count_of(job.operands.first.shape);
      summation.lanes *= static_cast<int>(std::gcd(terms.size(), 4U)) * (is_alone ? 4 : 1);
    }
    float* results = job.result + start;
    for (std::size_t i = 0; i < terms.size(); ++i) terms[i] = results[offsets[i]];
    const float largest = std::ranges::max(terms);
    for (float& term : terms) term /= largest;
    const float factor = 1 / (largest * add_up(terms, summation));
    for (const Index offset : offsets) results[offset] *= factor;
  });
}

void emulate_running_sum(const SumJob& job) {
  const bool exclusive = number_of(*job.node, "exclusive") == 1;
  const bool reverse = number_of(*job.node, "reverse") == 1;
  const auto run = [&](std::size_t, Index start, const auto& offsets, auto) {
    float sum = 0;
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      const Index place = start + offsets[reverse ? offsets.size() - 1 - i : i];
      const float next = round_to_fp16(sum + job.operands.first.data[place]);
      job.result[place] = exclusive ? sum : next;
      sum = next;
    }
  };
  for_each_line(job, job.operands.axes, run);
}

// Adds the sum's error to the exact result, which has the right divisor at the edges.
void emulate_pool(const SumJob& job) {
  const Operands::Tensor& images = job.operands.first;
  const auto input = std::span(images.shape).subspan(2);
  const auto output = std::span(job.operands.exact.shape).subspan(2);
  const std::vector<Index> kernel = integers_of(*job.node, "kernel_shape");
  const Windows windows(*job.node, input, output, kernel);
  const Index taps = count_of(kernel);
  const Index pixels = count_of(input);
  const Index results = count_of(output);
  const Index planes = images.shape[0] * images.shape[1];
  kernels::for_each_row(job.threads, results, planes * taps, [&](std::size_t result) {
    std::vector<Index> places(taps);
    windows.places_for(static_cast<Index>(result), places);
    std::vector<float> terms(taps);
    for (Index plane = 0; plane < planes; ++plane) {
      for (Index i = 0; i < taps; ++i)
        terms[i] = places[i] < 0 ? 0 : images.data[(plane * pixels) + places[i]];
      const double exact = std::accumulate(terms.begin(), terms.end(), 0.0);
      const double error = add_up(terms, job.summation) - exact;
      job.result[(plane * results) + result] +=
          static_cast<float>(error / static_cast<double>(taps));
    }
  });
}

}  // namespace mezzo::onnx
