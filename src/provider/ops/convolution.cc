// A convolution is a product whose rows are windows of a padded image with its channels last. A
// transposed one is several of those, which each give every so many pixels of its result.

#include <algorithm>
#include <array>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/op.h"
#include "provider/ops/product.h"
#include "provider/ops/windows.h"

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

bool is_depthwise(const Shape& weights, std::size_t groups) {
  return groups > 1 && weights[0] == groups && weights[1] == 1;
}

Sliding sliding_of(const Attributes& attributes, const Shape& weights) {
  Sliding sliding(attributes);
  sliding.kernel.assign(weights.begin() + 2, weights.end());
  return sliding;
}

// How the windows of one convolution are read as rows.
struct Filtering {
  std::size_t groups;
  std::size_t channels;  // Of a group.
  std::int64_t last_taps;
  bool is_dilated;  // Along the last axis.

  // Whether each line of a window is one run, given pixels that lie densely.
  [[nodiscard]] bool has_lines() const { return groups == 1 && (!is_dilated || last_taps == 1); }

  // A run must have an even length.
  [[nodiscard]] std::size_t padding() const {
    return has_lines() && last_taps % 2 == 0 ? 0 : channels % 2;
  }
};

// The axes of [batch, groups, channels, ...] with the groups and their channels last.
Order groups_last(std::size_t rank) {
  Order order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 3, order.end());
  return order;
}

// From [sets, filters, channels, ...] to a packed matrix for each set.
Tensor pack_filters(Planner& planner, Tensor filters, const Filtering& filtering) {
  Margins margins(filters.rank());
  margins.after[2] = static_cast<std::int64_t>(filtering.padding());
  Order order = row_major(filters.rank());
  std::rotate(order.begin() + 2, order.begin() + 3, order.end());
  filters = permuted(padded(planner, std::move(filters), margins, Element::bf16, order), order);
  const Shape shape = {filters.shape[0], filters.shape[1],
                       count_of(part_of(filters.shape, 2, filters.rank()))};
  return packed(planner, transposed(reshaped(planner, std::move(filters), shape)));
}

// As [batch, groups, channels, ...], with its padding in memory.
Tensor padded_image(Planner& planner, Tensor image, const std::vector<Slide>& slides,
                    const Filtering& filtering) {
  image = unflattened(std::move(image), 1, {filtering.groups, filtering.channels});
  Margins margins(image.rank());
  margins.after[2] = static_cast<std::int64_t>(filtering.padding());
  bool is_ready = image.type == Element::bf16 && filtering.padding() == 0 &&
                  filtering.channels % 2 == 0 && image.strides[2] == 1;
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    const std::int64_t missing =
        ((slide.output - 1) * slide.stride) + slide.reach() - slide.before - slide.input;
    margins.before[i + 3] = slide.before;
    margins.after[i + 3] = std::max<std::int64_t>(missing, 0);
    is_ready = is_ready && slide.before == 0 && missing <= 0;
  }
  const Order order = groups_last(image.rank());
  return is_ready ? std::move(image)
                  : padded(planner, std::move(image), margins, Element::bf16, order);
}

// `image` is from `padded_image`, and `filters` has a packed matrix for each group.
Tensor convolve(Planner& planner, const Tensor& image, const std::vector<Slide>& slides,
                Tensor filters, std::size_t channels, bool is_weight) {
  const Shape shape = result_shape(image.shape[0], channels, slides);
  const Order order = channels_last(shape.size());
  Product product = {.sizes = permuted(dense_tensor(Element::fp32, shape, order), order).shape,
                     .rows = without_axis(without_axis(image, 1), 1),
                     .run_length = image.shape[2],
                     .row_size = image.shape[2],
                     .right = std::move(filters),
                     .is_weight = is_weight,
                     .groups = image.shape[1],
                     .group_stride = image.strides[1]};
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    const std::size_t step = image.strides[i + 3] * slide.dilation;
    product.rows.shape[i + 1] = slide.output;
    product.rows.strides[i + 1] *= slide.stride;
    product.row_size *= std::min(slide.stride, slide.taps);
    if (i + 1 == slides.size() && step == product.run_length) {
      product.run_length *= slide.taps;
      continue;
    }
    std::vector<std::size_t> runs;
    for (const std::size_t run : product.runs) {
      for (std::int64_t tap = 0; tap < slide.taps; ++tap) runs.push_back(run + (tap * step));
    }
    product.runs = std::move(runs);
  }
  product.period = count_of(product.rows.shape);
  return from_source(source_of(planner, std::move(product)), shape, order);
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
  if (!is_depthwise(weights.shape, filtering.groups)) {
    return pack_filters(
        planner, unflattened(weights, 0, {filtering.groups, weights.shape[0] / filtering.groups}),
        filtering);
  }
  Order order = row_major(weights.rank());
  std::rotate(order.begin(), order.begin() + 1, order.end());
  Tensor widened = planner.allocate(Element::fp32, weights.shape, order);
  copy(planner, weights, widened);
  return widened;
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
  Tensor filters =
      is_weight ? call.pack(1) : pack_conv(call.planner, call.attributes, call.take(1));
  Tensor sums =
      is_depthwise(weights, filtering.groups)
          ? folded_windows(call.planner, call.take(0), slides, kernels::Folding::weighted_sum,
                           filters)
          : convolve(call.planner, padded_image(call.planner, call.take(0), slides, filtering),
                     slides, std::move(filters), weights[0], is_weight);
  Shape bias_shape(weights.size() - 1, 1);
  bias_shape[0] = weights[0];
  call.give(with_bias(call, std::move(sums), bias_shape, weights[0]));
}

// Along an axis with the stride s, pixel q * s + p of the result has the phase p. It is the sum
// over j of input[q - j] * weights[p + j * s].
struct Phases {
  Shape strides;
  Shape taps;  // How many j.
  Filtering filtering;
};

Phases phases_of(const Attributes& attributes, const Shape& weights) {
  const std::size_t groups = groups_of(attributes, weights);
  const Sliding sliding = sliding_of(attributes, weights);
  sliding.check(weights);
  Phases phases = {.filtering = {.groups = groups, .channels = weights[0] / groups}};
  for (std::size_t i = 0; i + 2 < weights.size(); ++i) {
    const Slide slide = slide_of(sliding, weights, i);
    phases.strides.push_back(slide.stride);
    phases.taps.push_back(divide_up(slide.reach(), slide.stride));
  }
  phases.filtering.last_taps = static_cast<std::int64_t>(phases.taps.back());
  return phases;
}

// A set of filters for each phase of the outer axes and each group. The phases of the last axis
// lie side by side in the result, so they are filters of one set.
Tensor pack_conv_transpose(Planner& planner, const Attributes& attributes, const Tensor& weights) {
  const Phases phases = phases_of(attributes, weights.shape);
  const Sliding sliding = sliding_of(attributes, weights.shape);
  const std::size_t axes = phases.strides.size();
  std::vector<AxisMap> maps(weights.rank());
  for (std::size_t i = 0; i < axes; ++i) {
    const Slide slide = slide_of(sliding, weights.shape, i);
    auto& map = maps[i + 2].emplace();
    for (std::int64_t phase = 0; phase < slide.stride; ++phase) {
      for (auto j = static_cast<std::int64_t>(phases.taps[i]); j-- > 0;) {
        const std::int64_t at = phase + (j * slide.stride);
        map.push_back(at % slide.dilation == 0 && at < slide.reach() ? at / slide.dilation
                                                                     : kZeros);
      }
    }
  }
  Tensor filters = remapped(planner, weights, maps);
  for (std::size_t i = axes; i-- > 0;)
    filters = unflattened(std::move(filters), i + 2, {phases.strides[i], phases.taps[i]});
  filters =
      unflattened(std::move(filters), 0, {phases.filtering.groups, phases.filtering.channels});
  Order order;
  for (std::size_t i = 0; i + 1 < axes; ++i) order.push_back(3 + (2 * i));
  order.insert(order.end(), {0, 1 + (2 * axes), 2, 1});
  for (std::size_t i = 0; i < axes; ++i) order.push_back(4 + (2 * i));
  Shape shape = {count_of(part_of(phases.strides, 0, axes - 1)) * phases.filtering.groups,
                 phases.strides.back() * weights.shape[1], phases.filtering.channels};
  shape.insert(shape.end(), phases.taps.begin(), phases.taps.end());
  return pack_filters(planner, reshaped(planner, permuted(std::move(filters), order), shape),
                      phases.filtering);
}

// `before` is how much of the whole result is cut off.
Slide transposed_slide(const Call& call, const Sliding& sliding, std::size_t axis) {
  Slide slide = slide_of(sliding, call.inputs[0].shape, axis);
  const auto from_end = [&](const Attributes::List& list) {
    return list.end()[std::int64_t(axis) - std::ssize(sliding.kernel)];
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

void conv_transpose(Call& call) {
  const Shape weights = call.inputs[1].shape;
  const Phases phases = phases_of(call.attributes, weights);
  const std::size_t groups = phases.filtering.groups;
  const std::size_t axes = phases.strides.size();
  check_channels(call.inputs[0].shape, weights[0], weights, groups);
  std::vector<Slide> wanted;
  std::vector<Slide> slides;
  Shape shape = {call.inputs[0].shape[0], groups * weights[1]};
  for (std::size_t i = 0; i < axes; ++i) {
    const Slide slide =
        wanted.emplace_back(transposed_slide(call, sliding_of(call.attributes, weights), i));
    const auto taps = static_cast<std::int64_t>(phases.taps[i]);
    const std::int64_t first = slide.before / slide.stride;
    const auto end =
        static_cast<std::int64_t>(divide_up(slide.before + slide.output, slide.stride));
    slides.push_back(
        {.input = slide.input, .output = end - first, .taps = taps, .before = taps - 1 - first});
    shape.push_back((end - first) * slide.stride);
  }
  const bool is_weight = call.pack(1).buffer != nullptr;
  const Tensor filters =
      is_weight ? call.pack(1) : pack_conv_transpose(call.planner, call.attributes, call.take(1));
  const Tensor image = padded_image(call.planner, call.take(0), slides, phases.filtering);
  call.planner.address(image);
  Tensor result = call.planner.allocate(call.types[0], shape, channels_last(shape.size()));
  Shape bias_shape(axes + 3, 1);
  bias_shape[0] = groups;
  bias_shape[2] = weights[1];
  for (std::size_t set = 0; set < filters.shape[0] / groups; ++set) {
    // As [batch, groups, last phase, channels, ...].
    Tensor to =
        unflattened(result, axes + 1, {std::size_t(slides.back().output), phases.strides.back()});
    for (std::size_t i = axes - 1, rest = set; i-- > 0; rest /= phases.strides[i]) {
      to = without_axis(
          unflattened(std::move(to), i + 2, {std::size_t(slides[i].output), phases.strides[i]}),
          i + 3, rest % phases.strides[i]);
    }
    to = unflattened(std::move(to), 1, {groups, weights[1]});
    Order order = row_major(to.rank());
    std::rotate(order.begin() + 2, order.end() - 1, order.end());
    const Shape channels = {groups, phases.strides.back(), weights[1]};
    Tensor sums = convolve(call.planner, image, slides, sliced(filters, 0, set * groups, groups),
                           count_of(channels), is_weight);
    sums = with_bias(call, unflattened(std::move(sums), 1, channels), bias_shape, shape[1]);
    copy(call.planner, std::move(sums), permuted(std::move(to), order));
  }
  for (std::size_t i = 0; i < axes; ++i)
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
