#include <algorithm>
#include <array>

#include "provider/ops/op.h"
#include "provider/ops/reductions.h"
#include "provider/ops/windows.h"

namespace mezzo::provider {
namespace {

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

void average_pool(Call& call) {
  const std::vector<Slide> slides = slides_of(Sliding(call.attributes), call.inputs[0].shape);
  Tensor sums = folded_windows(call.planner, call.take(0), slides, kernels::Folding::sum);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    std::vector<float> shares =
        shares_of(slides[i], call.attributes.integer("count_include_pad") != 0);
    if (std::ranges::adjacent_find(shares, std::not_equal_to()) == shares.end()) shares.resize(1);
    Shape shape(slides.size() - i, 1);
    shape[0] = shares.size();
    sums = call.apply(kernels::Operation::multiply, std::move(sums),
                      known_tensor<float>(Element::fp32, shape, shares));
  }
  call.give(std::move(sums));
}

void max_pool(Call& call) {
  const std::vector<Slide> slides = slides_of(Sliding(call.attributes), call.inputs[0].shape);
  call.give(folded_windows(call.planner, call.take(0), slides, kernels::Folding::max));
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
