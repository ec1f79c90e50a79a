#include "provider/ops/norms.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "kernels/gemm/packed.h"
#include "mezzo/error.h"
#include "provider/idioms.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

using kernels::Normalization;
using kernels::Reduction;
using Do = kernels::Operation;

// For rows that lie together and fit the cache: one pass over memory.
struct RowNorm {
  Normalization normalization;
  float epsilon;
  std::size_t width;
  std::size_t pitch;
  decltype(RowStream::fill) fill;
  Address from;
  kernels::Matrices layout;

  void operator()(std::size_t first, std::size_t count, const Sink& sink) const {
    kernels::Scratch scratch;
    // A few rows at a time stay in the first cache from the norm to the sink.
    const std::size_t step =
        width >= 512 ? kernels::divide_up(2048, width) : 8 * kernels::divide_up(256, width);
    float* memory = scratch.floats((fill ? count : step) * pitch);
    if (fill) fill(first, count, memory);
    for (std::size_t done = 0; done < count; done += step) {
      kernels::WidenedRows rows = {.from = layout,
                                   .rows = std::min(step, count - done),
                                   .columns = width,
                                   .to = memory + (fill ? done * pitch : 0),
                                   .pitch = pitch};
      rows.from.data =
          fill ? static_cast<void*>(rows.to)
               : from.get() + ((first + done) * layout.row_stride * size_of(layout.dtype));
      kernels::normalize_rows(normalization, rows, epsilon);
      sink({.row = first + done, .rows = rows.rows, .columns = width, .data = rows.to});
    }
  }
};

// `x` has the reduced axes last.
Source normalize_rows(Planner& planner, Tensor x, std::size_t kept, RowNorm norm) {
  Source source = {.sizes = part_of(x.shape, 0, kept), .pitch = norm.pitch};
  const std::size_t rows = source.period = count_of(source.sizes);
  source.sizes.push_back(norm.width);
  std::size_t height = kernels::divide_up(4096, norm.width);
  if (auto stream = x.shape.back() == norm.width ? as_stream(planner, x, Element::fp32, norm.pitch)
                                                 : std::nullopt) {
    norm.fill = std::move(stream->fill);
    source.period = stream->period;
    source.reads = std::move(stream->reads);
    height = 24;
  } else {
    x = reshaped(planner, std::move(x), {rows, norm.width});
    const Element type = x.type;
    if (x.strides[1] != 1) x = arranged(planner, std::move(x), type, {0, 1});
    norm.from = planner.address(x);
    norm.layout = {.dtype = x.dtype(), .row_stride = x.strides[0], .column_stride = 1};
    source.reads = {std::move(x)};
  }
  const std::size_t down = kernels::divide_up(source.period, height);
  source.tasks = rows / source.period * down;
  source.produce = [norm, down, height, period = source.period](std::size_t task,
                                                                const Sink& sink) {
    const std::size_t row = task % down * height;
    norm((task / down * period) + row, std::min(height, period - row), sink);
  };
  if (norm.normalization == Normalization::softmax) source.produce_rows = norm;
  return source;
}

// For any other layout: a pass for each statistic, and a lazy one for the result.
Tensor normalize_in_passes(Planner& planner, const Tensor& x, const Axes& axes,
                           Normalization normalization, float epsilon) {
  if (normalization == Normalization::softmax) {
    const Tensor powers =
        apply(planner, Do::exp,
              apply(planner, Do::subtract, x, reduced(planner, x, axes, Reduction::max)));
    return apply(planner, Do::multiply, powers,
                 apply(planner, Do::divide, 1.0F, reduced(planner, powers, axes, Reduction::sum)));
  }
  const Tensor mean =
      normalization == Normalization::standardize ? mean_of(planner, x, axes) : Tensor();
  Tensor factor = reduced(planner, x, axes, Reduction::sum_of_squares, mean);
  factor =
      apply(planner, Do::divide, std::move(factor), static_cast<float>(count_along(x.shape, axes)));
  factor = apply(planner, Do::square_root, apply(planner, Do::add, std::move(factor), epsilon));
  factor = apply(planner, Do::divide, 1.0F, std::move(factor));
  planner.address(factor);
  return apply(planner, Do::multiply, mean.buffer ? apply(planner, Do::subtract, x, mean) : x,
               std::move(factor));
}

float epsilon_of(const Call& call, float otherwise = 1e-5F) {
  return call.attributes.number("epsilon", otherwise);
}

Tensor scaled_and_shifted(Call& call, Tensor x, std::size_t scale, bool has_bias = true) {
  if (call.has(scale)) x = adjusted(call, Do::multiply, std::move(x), call.take(scale));
  return has_bias && call.has(scale + 1)
             ? adjusted(call, Do::add, std::move(x), call.take(scale + 1))
             : std::move(x);
}

template <Normalization kNormalization>
void over_trailing_axes(Call& call) {
  const std::size_t rank = call.inputs[0].rank();
  const Axes axes = trailing_axes(rank, axis_in(call.attributes.integer("axis", -1), rank));
  call.give(scaled_and_shifted(
      call, normalized(call.planner, call.take(0), axes, kNormalization, epsilon_of(call)), 1));
}

Axes one_axis(const Call& call) {
  Axes axes(call.inputs[0].rank(), false);
  axes[axis_in(call.attributes.integer("axis", -1), axes.size())] = true;
  return axes;
}

void softmax(Call& call) {
  const Axes axes = one_axis(call);
  call.give(normalized(call.planner, call.take(0), axes, Normalization::softmax));
}

void log_softmax(Call& call) {
  const Axes axes = one_axis(call);
  const Tensor x = call.take(0);
  const Tensor shifted =
      call.apply(Do::subtract, x, reduced(call.planner, x, axes, Reduction::max));
  const Tensor sums = reduced(call.planner, call.apply(Do::exp, shifted), axes, Reduction::sum);
  call.give(call.apply(Do::subtract, shifted, call.apply(Do::log, sums)));
}

// The inputs are x, skip, scale, then for a layer norm its bias, and then a bias for the sum.
template <Normalization kNormalization>
void skip_norm(Call& call) {
  constexpr bool kCenters = kNormalization == Normalization::standardize;
  constexpr std::size_t kBias = kCenters ? 4 : 3;
  Tensor sum =
      call.has(kBias) ? adjusted(call, Do::add, call.take(0), call.take(kBias)) : call.take(0);
  sum = retyped(call.planner, adjusted(call, Do::add, std::move(sum), call.take(1)),
                call.wants(3) ? call.types[3] : Element::fp32);
  const Axes axes = trailing_axes(sum.rank(), axis_in(-1, sum.rank()));
  call.give(scaled_and_shifted(
      call, normalized(call.planner, sum, axes, kNormalization, epsilon_of(call, 1e-12F)), 2,
      kCenters));
  call.outputs.resize(3);
  call.give(std::move(sum));
}

// Makes the parameters from input `first` on broadcast along the channels.
void spread_over_channels(Call& call, std::size_t first) {
  const Shape& shape = call.inputs[0].shape;
  for (std::size_t i = first; i < call.inputs.size(); ++i) {
    call.inputs[i] = per_channel(call.take(i), shape.size() > 1 ? shape[1] : 1, shape.size());
  }
}

void batch_norm(Call& call) {
  // With those it goes to the CPU provider, which crashes without them.
  if (call.attributes.integer("training_mode") != 0)
    throw InputError("in training mode it needs all three outputs");
  spread_over_channels(call, 1);
  const bool was_at_once = call.planner.at_once;
  call.planner.at_once |= is_known(call.inputs[1]) && is_known(call.inputs.back());
  const Tensor factor =
      call.apply(Do::divide, call.take(1),
                 call.apply(Do::square_root, call.apply(Do::add, call.take(4), epsilon_of(call))));
  call.planner.address(factor);
  call.planner.at_once = was_at_once;
  call.give(call.apply(
      Do::add,
      call.apply(Do::multiply, call.apply(Do::subtract, call.take(0), call.take(3)), factor),
      call.take(2)));
}

void instance_norm(Call& call) {
  spread_over_channels(call, 1);
  const Axes axes = trailing_axes(call.inputs[0].rank(), 2);
  call.give(scaled_and_shifted(
      call,
      normalized(call.planner, call.take(0), axes, Normalization::standardize, epsilon_of(call)),
      1));
}

// Before opset 21, the scale and the bias have a number for each group.
void group_norm(Call& call) {
  const Shape shape = call.inputs[0].shape;
  const auto groups = static_cast<std::size_t>(call.attributes.integer("num_groups"));
  if (shape.size() < 2 || groups == 0) throw InputError("it needs channels, and one group or more");
  const Shape split = {groups, shape[1] / groups};
  for (std::size_t i = 1; i < call.inputs.size(); ++i) {
    Tensor& parameter = call.inputs[i];
    if (parameter.shape == Shape{groups})
      parameter = reshaped(call.planner, expanded(with_axis(parameter, 1), split), {shape[1]});
  }
  spread_over_channels(call, 1);
  Tensor x =
      normalized(call.planner, unflattened(call.take(0), 1, split),
                 trailing_axes(shape.size() + 1, 2), Normalization::standardize, epsilon_of(call));
  call.give(scaled_and_shifted(call, reshaped(call.planner, std::move(x), shape), 1));
}

}  // namespace

Tensor normalized(Planner& planner, Tensor x, const Axes& axes, Normalization normalization,
                  float epsilon) {
  constexpr std::size_t kWidest = std::size_t{1} << 16;
  if (count_of(x.shape) == 0) return x;
  const std::size_t width = count_along(x.shape, axes);
  Order order = order_of(x);
  const auto innermost = std::ranges::find_if(order | std::views::reverse,
                                              [&](std::size_t axis) { return x.shape[axis] > 1; });
  const bool has_rows = innermost.base() == order.begin() || (axes[*innermost] && width <= kWidest);
  const auto moved =
      std::ranges::stable_partition(order, [&](std::size_t axis) { return !axes[axis]; });
  if (!has_rows) return normalize_in_passes(planner, x, axes, normalization, epsilon);
  const Shape shape = x.shape;
  const RowNorm norm = {.normalization = normalization,
                        .epsilon = epsilon,
                        .width = width,
                        .pitch = kernels::round_up(width, 16)};
  return from_source(
      normalize_rows(planner, permuted(std::move(x), order), order.size() - moved.size(), norm),
      shape, order);
}

std::span<const Op> norm_ops() {
  using enum Normalization;
  static constexpr auto kOps = std::to_array<Op>({
      {"BatchNormalization", "f", batch_norm},
      {"GroupNormalization", "f", group_norm},
      {"InstanceNormalization", "f", instance_norm},
      {"LayerNormalization", "f", over_trailing_axes<standardize>},
      {"LogSoftmax", "f", log_softmax},
      {"RMSNormalization", "f", over_trailing_axes<rescale>},
      {"SimplifiedLayerNormalization", "f", over_trailing_axes<rescale>},
      {"Softmax", "f", provider::softmax},
      {"com.microsoft::SkipLayerNormalization", "f", skip_norm<standardize>, Role::computes,
       "f--f"},
      {"com.microsoft::SkipSimplifiedLayerNormalization", "f", skip_norm<rescale>, Role::computes,
       "f--f"},
      {kFlatSoftmax, "f", over_trailing_axes<Normalization::softmax>},
      {kRescale, "f", over_trailing_axes<rescale>},
      {kStandardize, "f", over_trailing_axes<standardize>},
  });
  return kOps;
}

}  // namespace mezzo::provider
