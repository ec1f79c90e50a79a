// A transposed convolution is several plain ones, which each give every so many pixels of its
// result.

#include <algorithm>
#include <array>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/filtering.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

using kernels::divide_up;
using Do = kernels::Operation;

std::size_t groups_of(const Attributes& attributes, const Shape& weights) {
  const std::int64_t groups = attributes.integer("group", 1);
  if (weights.size() < 3 || groups < 1 || weights[0] % groups != 0) {
    throw InputError(
        std::format("weights of shape {} do not fit {} groups", text_of(weights), groups));
  }
  return groups;
}

Sliding sliding_of(const Attributes& attributes, const Shape& weights) {
  Sliding sliding(attributes);
  sliding.kernel.assign(weights.begin() + 2, weights.end());
  return sliding;
}

Filtering filtering_of(const Attributes& attributes, const Shape& weights) {
  const Attributes::List dilations = attributes.list("dilations");
  return {.groups = groups_of(attributes, weights),
          .channels = weights[1],
          .last_taps = static_cast<std::int64_t>(weights.back()),
          .is_dilated = !dilations.empty() && dilations.back() != 1};
}

Tensor pack_conv(Planner& planner, const Attributes& attributes, const Tensor& weights) {
  const Filtering filtering = filtering_of(attributes, weights.shape);
  return pack_filters(
      planner, unflattened(weights, 0, {1, filtering.groups, weights.shape[0] / filtering.groups}),
      filtering);
}

void check_channels(const Shape& image, std::size_t channels, const Shape& weights,
                    std::size_t groups) {
  if (image.size() == weights.size() && image[1] == channels) return;
  throw InputError(
      std::format("an input of shape {} does not fit {} groups with weights of shape {}",
                  text_of(image), groups, text_of(weights)));
}

Tensor with_bias(Call& call, Tensor sums, const Shape& bias_shape, std::size_t channels) {
  if (!call.has(2)) return sums;
  Tensor bias = reshaped(call.planner, per_channel(call.inputs[2], channels, 2), bias_shape);
  return call.apply(Do::add, std::move(sums), std::move(bias));
}

void conv(Call& call) {
  const Shape weights = call.inputs[1].shape;
  const Filtering filtering = filtering_of(call.attributes, weights);
  check_channels(call.inputs[0].shape, filtering.groups * weights[1], weights, filtering.groups);
  const std::vector<Slide> slides =
      slides_of(sliding_of(call.attributes, weights), call.inputs[0].shape);
  const bool is_weight = call.pack(1).buffer != nullptr;
  const Tensor packed =
      is_weight ? call.pack(1) : pack_conv(call.planner, call.attributes, call.take(1));
  Tensor sums =
      filtered(call.planner,
               prepared_image(call.planner, call.take(0), slides, filtering, weights[0]), slides,
               {.filtering = filtering,
                .packed = without_axis(packed, 0),
                .channels = weights[0],
                .is_weight = is_weight});
  Shape bias_shape(weights.size() - 1, 1);
  bias_shape[0] = weights[0];
  call.give(with_bias(call, std::move(sums), bias_shape, weights[0]));
}

// Along an axis with the stride s, pixel q * s + p of the result has the phase p. It is the sum
// over j of input[q - j] * weights[p + j * s]. Each phase has a set of filters, except that those
// of the last axis share one where they can be filters side by side.
struct Phases {
  Shape sets;
  std::size_t shared = 1;
  std::vector<Slide> windows;  // Over j.
  Filtering filtering;
};

Phases phases_of(const Attributes& attributes, const Shape& weights) {
  const std::size_t groups = groups_of(attributes, weights);
  const Sliding sliding = sliding_of(attributes, weights);
  sliding.check(weights);
  Phases phases = {.filtering = {.groups = groups, .channels = weights[0] / groups}};
  for (std::size_t i = 0; i + 2 < weights.size(); ++i) {
    const Slide slide = slide_of(sliding, weights, i);
    phases.sets.push_back(slide.stride);
    const auto taps = static_cast<std::int64_t>(divide_up(slide.reach(), slide.stride));
    phases.windows.push_back(slide.stride == 1
                                 ? Slide{.taps = slide.taps, .dilation = slide.dilation}
                                 : Slide{.taps = taps});
  }
  if (!phases.filtering.is_depthwise()) std::swap(phases.shared, phases.sets.back());
  phases.filtering.last_taps = phases.windows.back().taps;
  phases.filtering.is_dilated = phases.windows.back().dilation != 1;
  return phases;
}

// The weight of each phase and tap.
AxisMap map_of(const Slide& slide, const Slide& window) {
  std::vector<std::int64_t> map;
  for (std::int64_t phase = 0; phase < slide.stride; ++phase) {
    for (std::int64_t tap = window.taps; tap-- > 0;) {
      const std::int64_t at = phase + (tap * window.dilation * slide.stride);
      map.push_back(at % slide.dilation == 0 && at < slide.reach() ? at / slide.dilation : kZeros);
    }
  }
  return map;
}

Tensor pack_conv_transpose(Planner& planner, const Attributes& attributes, const Tensor& weights) {
  const Phases phases = phases_of(attributes, weights.shape);
  const Sliding sliding = sliding_of(attributes, weights.shape);
  const std::size_t axes = phases.sets.size();
  std::vector<AxisMap> maps(2);
  for (std::size_t i = 0; i < axes; ++i)
    maps.push_back(map_of(slide_of(sliding, weights.shape, i), phases.windows[i]));
  // As [groups, channels, filters], and then sets, shared phases and taps for each axis.
  Tensor filters = unflattened(remapped(planner, weights, maps), 0,
                               {phases.filtering.groups, phases.filtering.channels});
  Order order;
  Order taps;
  Shape shape = {count_of(phases.sets), phases.filtering.groups, phases.shared * weights.shape[1],
                 phases.filtering.channels};
  for (std::size_t i = 0; i < axes; ++i) {
    shape.push_back(phases.windows[i].taps);
    filters = unflattened(std::move(filters), 3 + (3 * i),
                          {phases.sets[i], i + 1 == axes ? phases.shared : 1, shape.back()});
    order.push_back(3 + (3 * i));
    if (i + 1 < axes) order.push_back(4 + (3 * i));
    taps.push_back(5 + (3 * i));
  }
  order.insert(order.end(), {0, 1 + (3 * axes), 2, 1});
  order.insert(order.end(), taps.begin(), taps.end());
  return pack_filters(planner, reshaped(planner, permuted(std::move(filters), order), shape),
                      phases.filtering);
}

// `before` is how much of the whole result is cut off.
Slide transposed_slide(const Call& call, const Sliding& sliding, std::size_t axis) {
  Slide slide = slide_of(sliding, call.inputs[0].shape, axis);
  const auto from_end = [&](const Attributes::List& list) {
    return list.end()[static_cast<std::int64_t>(axis) - std::ssize(sliding.kernel)];
  };
  const Attributes::List extra = call.attributes.list("output_padding");
  const Attributes::List asked = call.attributes.list("output_shape");
  const std::int64_t whole = ((slide.input - 1) * slide.stride) + slide.reach() +
                             (extra.size() >= sliding.kernel.size() ? from_end(extra) : 0);
  const bool is_asked = asked.size() >= sliding.kernel.size();
  if (sliding.auto_pad == "VALID") slide.before = slide.after = 0;
  slide.output = whole - slide.before - slide.after;
  if (is_asked || sliding.auto_pad.starts_with("SAME")) {
    slide.output = is_asked ? from_end(asked) : std::min(slide.input * slide.stride, whole);
    const std::int64_t total = std::max<std::int64_t>(whole - slide.output, 0);
    slide.before = sliding.auto_pad == "SAME_UPPER" ? total / 2 : total - (total / 2);
  }
  if (slide.output < 1)
    throw InputError(std::format("an input of shape {} leaves nothing along axis {}",
                                 text_of(call.inputs[0].shape), axis + 2));
  return slide;
}

// The pixels of one set, as [batch, groups, shared phases, channels, ...].
Tensor pixels_of(Tensor result, const Phases& phases, std::size_t set) {
  const std::size_t axes = phases.sets.size();
  const Shape last = {result.shape.back() / phases.shared, phases.shared};
  result = unflattened(std::move(result), axes + 1, last);
  for (std::size_t i = axes; i-- > 0; set /= phases.sets[i]) {
    const Shape split = {result.shape[i + 2] / phases.sets[i], phases.sets[i]};
    result =
        without_axis(unflattened(std::move(result), i + 2, split), i + 3, set % phases.sets[i]);
  }
  const Shape channels = {phases.filtering.groups, result.shape[1] / phases.filtering.groups};
  Order order = row_major(axes + 4);
  std::rotate(order.begin() + 2, order.end() - 1, order.end());
  return permuted(unflattened(std::move(result), 1, channels), order);
}

void conv_transpose(Call& call) {
  const Shape weights = call.inputs[1].shape;
  const Phases phases = phases_of(call.attributes, weights);
  const Shape channels = {phases.filtering.groups, phases.shared, weights[1]};
  check_channels(call.inputs[0].shape, weights[0], weights, channels[0]);
  std::vector<Slide> wanted;
  std::vector<Slide> slides = phases.windows;
  Shape shape = {call.inputs[0].shape[0], channels[0] * weights[1]};
  for (Slide& window : slides) {
    const Slide slide = wanted.emplace_back(
        transposed_slide(call, sliding_of(call.attributes, weights), wanted.size()));
    const std::int64_t first = slide.before / slide.stride;
    window.input = slide.input;
    window.output =
        static_cast<std::int64_t>(divide_up(slide.before + slide.output, slide.stride)) - first;
    window.before = window.reach() - 1 - first;
    shape.push_back(window.output * slide.stride);
  }
  const bool is_weight = call.pack(1).buffer != nullptr;
  const Tensor packed =
      is_weight ? call.pack(1) : pack_conv_transpose(call.planner, call.attributes, call.take(1));
  const Tensor image =
      prepared_image(call.planner, call.take(0), slides, phases.filtering, count_of(channels));
  call.planner.address(image);
  Tensor result = call.planner.allocate(call.types[0], shape, channels_last(shape.size()));
  Shape bias_shape = {channels[0], 1, weights[1]};
  bias_shape.resize(slides.size() + 3, 1);
  for (std::size_t set = 0; set < packed.shape[0]; ++set) {
    Tensor sums = filtered(call.planner, image, slides,
                           {.filtering = phases.filtering,
                            .packed = without_axis(packed, 0, set),
                            .channels = count_of(channels),
                            .is_weight = is_weight});
    sums = with_bias(call, unflattened(std::move(sums), 1, channels), bias_shape, shape[1]);
    copy(call.planner, std::move(sums), pixels_of(result, phases, set));
  }
  for (std::size_t i = 0; i < wanted.size(); ++i)
    result =
        sliced(std::move(result), i + 2, wanted[i].before % wanted[i].stride, wanted[i].output);
  call.give(std::move(result));
}

}  // namespace

std::span<const Op> convolution_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"Conv", "fwf", conv, Role::multiplies, "f-", nullptr, pack_conv},
      {"ConvTranspose", "fwf", conv_transpose, Role::multiplies, "f-", nullptr,
       pack_conv_transpose},
  });
  return kOps;
}

}  // namespace mezzo::provider
