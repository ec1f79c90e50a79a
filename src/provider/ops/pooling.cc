#include <algorithm>
#include <array>
#include <limits>

#include "provider/ops/movement.h"
#include "provider/ops/op.h"
#include "provider/ops/reductions.h"
#include "provider/ops/windows.h"

namespace mezzo::provider {
namespace {

using kernels::Folding;
using Do = kernels::Operation;

// For each window along one axis, the reciprocal of the number of its taps that count. Those that
// `ceil_mode` lets overhang the padding never do.
std::vector<float> shares_of(const Slide& slide, bool counts_padding) {
  const std::int64_t first = counts_padding ? -slide.before : 0;
  const std::int64_t end = slide.input + (counts_padding ? slide.after : 0);
  std::vector<float> shares;
  for (std::int64_t pixel = 0; pixel < slide.output; ++pixel) {
    float count = 0;
    for (std::int64_t tap = 0; tap < slide.taps; ++tap) {
      const std::int64_t at = (pixel * slide.stride) - slide.before + (tap * slide.dilation);
      count += at >= first && at < end ? 1 : 0;
    }
    shares.push_back(1 / std::max(count, 1.0F));
  }
  return shares;
}

std::vector<Slide> slides_for(const Call& call) {
  Sliding sliding(call.attributes);
  sliding.is_pool = true;
  return slides_of(sliding, call.inputs[0].shape);
}

// Vectors go along the image, for too few channels to fill them.
Tensor pooled_by_shifting(Call& call, Tensor x, std::size_t axis, const Slide& slide,
                          Folding folding) {
  Margins margins(x.rank());
  margins.before[axis] = slide.before;
  margins.after[axis] =
      ((slide.output - 1) * slide.stride) + slide.reach() - slide.before - slide.input;
  x = padded_with(call.planner, std::move(x), margins,
                  folding == Folding::max ? -std::numeric_limits<float>::infinity() : 0);
  Tensor total;
  for (std::int64_t tap = 0; tap < slide.taps; ++tap) {
    Tensor shifted = sliced(x, axis, tap * slide.dilation, slide.output);
    shifted.strides[axis] *= slide.stride;
    total = tap == 0 ? std::move(shifted)
                     : call.apply(folding == Folding::max ? Do::max : Do::add, std::move(total),
                                  std::move(shifted));
  }
  return total;
}

// A large window is folded along one axis after the other.
Tensor pooled(Call& call, Tensor x, const std::vector<Slide>& slides, Folding folding) {
  std::int64_t taps = 1;
  for (const Slide& slide : slides) taps *= slide.taps;
  const bool is_narrow =
      x.shape[1] < 8 && count_of(x.shape) > 0 && std::ranges::count(slides, 0, &Slide::output) == 0;
  if (taps <= 16 && !is_narrow) return folded_windows(call.planner, std::move(x), slides, folding);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    std::vector<Slide> one;
    for (const std::size_t size : part_of(x.shape, 2, x.rank()))
      one.push_back(
          {.input = static_cast<std::int64_t>(size), .output = static_cast<std::int64_t>(size)});
    one[i] = slides[i];
    x = is_narrow ? pooled_by_shifting(call, std::move(x), i + 2, slides[i], folding)
                  : folded_windows(call.planner, std::move(x), one, folding);
    if (folding == Folding::max) x = retyped(call.planner, std::move(x), call.types[0]);
  }
  return x;
}

void average_pool(Call& call) {
  const std::vector<Slide> slides = slides_for(call);
  Tensor sums = pooled(call, call.take(0), slides, Folding::sum);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    std::vector<float> shares =
        shares_of(slides[i], call.attributes.integer("count_include_pad") != 0);
    if (std::ranges::adjacent_find(shares, std::not_equal_to()) == shares.end()) shares.resize(1);
    Shape shape(slides.size() - i, 1);
    shape[0] = shares.size();
    sums = call.apply(Do::multiply, std::move(sums),
                      known_tensor<float>(Element::fp32, shape, shares));
  }
  call.give(std::move(sums));
}

void max_pool(Call& call) {
  const std::vector<Slide> slides = slides_for(call);
  call.give(pooled(call, call.take(0), slides, Folding::max));
}

void global_average_pool(Call& call) {
  const Axes axes = trailing_axes(call.inputs[0].rank(), 2);
  call.give(mean_of(call.planner, call.take(0), axes));
}

void global_max_pool(Call& call) {
  const Axes axes = trailing_axes(call.inputs[0].rank(), 2);
  call.give(reduced(call.planner, call.take(0), axes, kernels::Reduction::max));
}

}  // namespace

std::span<const Op> pooling_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"AveragePool", "f", average_pool},
      {"GlobalAveragePool", "f", global_average_pool},
      {"GlobalMaxPool", "f", global_max_pool},
      {"MaxPool", "f", max_pool},
  });
  return kOps;
}

}  // namespace mezzo::provider
