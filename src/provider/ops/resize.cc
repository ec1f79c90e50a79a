#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <ranges>

#include "kernels/gemm/packed.h"
#include "kernels/nn/reductions.h"
#include "mezzo/error.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

struct Stretch {
  std::size_t axis;
  std::size_t input;
  std::size_t output;
  float scale;

  // In fp32 and in this order, as the CPU provider does, since a nearest pixel may hang on the last
  // bit.
  [[nodiscard]] float origin(std::size_t pixel, const std::string& mode) const {
    const auto x = static_cast<float>(pixel);
    const auto from = static_cast<float>(input);
    const auto to = static_cast<float>(output);
    if (mode == "asymmetric") return x / scale;
    if (mode == "align_corners") return output == 1 ? 0 : x * (from - 1) / (to - 1);
    if (mode == "pytorch_half_pixel" && output == 1) return 0;
    const float offset =
        mode == "half_pixel_symmetric" ? from / 2 * (1 - (to / (scale * from))) : 0;
    return offset + ((x + 0.5F) / scale) - 0.5F;
  }
};

std::vector<Stretch> stretches_of(Call& call) {
  const Shape& shape = call.inputs[0].shape;
  const Order all = row_major(shape.size());
  Integers axes = call.integers(call.inputs.size(), "axes");
  if (axes.empty()) axes.assign(all.begin(), all.end());
  const Integers sizes = call.integers(3);
  const bool has_scales =
      sizes.empty() && call.has(2) && call.inputs[2].shape == Shape{axes.size()};
  if (!has_scales && sizes.size() != axes.size())
    throw InputError(std::format("it needs a scale or a size for each of {} axes", axes.size()));
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::size_t axis = axis_in(axes[i], shape.size());
    const auto input = static_cast<float>(shape[axis]);
    const Tensor& scales = call.inputs[2];
    const float scale = has_scales
                            ? static_cast<float>(number_at(call.planner.read(scales), scales.type,
                                                           i * scales.strides[0]))
                            : static_cast<float>(sizes[i]) / input;
    const double output = has_scales ? std::floor(scale * input) : static_cast<double>(sizes[i]);
    if (std::isnan(output) || output < 0 || output >= 0x1p31 || (input == 0 && output > 0)) {
      throw InputError(std::format("axis {} of the shape {} cannot be resized to {}", axis,
                                   text_of(shape), output));
    }
    if (scale != 1 && input > 0)
      stretches.push_back({.axis = axis,
                           .input = shape[axis],
                           .output = static_cast<std::size_t>(output),
                           .scale = scale});
  }
  // The CPU provider copies a tensor that keeps its shape, whatever the scales.
  if (std::ranges::all_of(stretches, [](const Stretch& each) { return each.input == each.output; }))
    stretches.clear();
  return stretches;
}

std::int64_t nearest(float x, const std::string& rounding, std::size_t size) {
  float whole = std::floor(x);
  const float rest = x - whole;
  if (rounding == "ceil" ? rest > 0
                         : rounding != "floor" &&
                               (rest > 0.5F || (rest == 0.5F && rounding == "round_prefer_ceil")))
    ++whole;
  return static_cast<std::int64_t>(std::clamp<float>(whole, 0, static_cast<float>(size - 1)));
}

// For each pixel of the result, `taps` pixels of the input and their weights.
struct Blend {
  std::size_t taps = 2;
  std::vector<std::size_t> pixels;
  std::vector<float> weights;
};

Blend blend_of(const Stretch& stretch, const Attributes& attributes) {
  const bool is_cubic = attributes.text("mode") == "cubic";
  const std::string mode = attributes.text("coordinate_transformation_mode");
  const float a = attributes.number("cubic_coeff_a", -0.75F);
  const auto last = static_cast<float>(stretch.input - 1);
  Blend blend = {.taps = is_cubic ? 4U : 2U};
  for (std::size_t pixel = 0; pixel < stretch.output; ++pixel) {
    const float x = is_cubic ? stretch.origin(pixel, mode)
                             : std::clamp(stretch.origin(pixel, mode), 0.0F, last);
    for (std::size_t tap = 0; tap < blend.taps; ++tap) {
      const float at = std::floor(x) + static_cast<float>(tap) - (is_cubic ? 1.0F : 0.0F);
      const float d = std::abs(x - at);
      const float cubic =
          d <= 1 ? ((((a + 2) * d) - (a + 3)) * d * d) + 1 : a * (((((d - 5) * d) + 8) * d) - 4);
      blend.pixels.push_back(static_cast<std::size_t>(std::clamp(at, 0.0F, last)));
      blend.weights.push_back(is_cubic ? cubic : 1 - d);
    }
  }
  return blend;
}

// Along one axis of a tensor that is dense in `order`.
Tensor interpolated(Planner& planner, const Tensor& x, const Order& order, const Stretch& stretch,
                    Blend blend) {
  Shape shape = x.shape;
  shape[stretch.axis] = stretch.output;
  const Tensor layout = dense_tensor(Element::fp32, shape, order);
  const std::size_t inner = layout.strides[stretch.axis];
  const std::size_t count = count_of(shape);
  if (count == 0) return planner.allocate(Element::fp32, shape, order);
  const Blocks blocks(count / inner, inner, 4096);
  const std::size_t pitch = kernels::round_up(blocks.width, 16);
  Source source = {
      .sizes = {blocks.rows, inner}, .pitch = pitch, .tasks = blocks.tasks(), .reads = {x}};
  source.produce = [=, blend = std::move(blend), from = planner.address(x), dtype = x.dtype()](
                       std::size_t task, const Sink& sink) {
    Block block = blocks.at(task);
    kernels::Scratch scratch;
    block.data = scratch.floats(block.rows * pitch);
    const kernels::Matrices rows = {.data = from.get(),
                                    .dtype = dtype,
                                    .batch_stride = stretch.input * inner,
                                    .row_stride = inner,
                                    .column_stride = 1};
    for (std::size_t i = 0; i < block.rows; ++i) {
      const std::size_t first = (block.row + i) % stretch.output * blend.taps;
      kernels::blend_rows(
          rows.advanced(rows.offset((block.row + i) / stretch.output, 0, block.column)),
          {&blend.pixels[first], blend.taps}, &blend.weights[first], block.columns,
          block.data + (i * pitch));
    }
    sink(block);
  };
  return from_source(std::move(source), shape, order);
}

void resize(Call& call) {
  const std::vector<Stretch> stretches = stretches_of(call);
  Tensor x = call.take(0);
  if (call.attributes.text("mode", "nearest") == "nearest") {
    const std::string mode = call.attributes.text("coordinate_transformation_mode");
    const std::string rounding = call.attributes.text("nearest_mode");
    std::vector<AxisMap> maps(x.rank());
    for (const Stretch& stretch : stretches) {
      for (auto& map = maps[stretch.axis].emplace(); map.size() < stretch.output;)
        map.push_back(nearest(stretch.origin(map.size(), mode), rounding, stretch.input));
    }
    call.give(remapped(call.planner, std::move(x), maps));
    return;
  }
  // Vectors go along the axes that keep their size.
  Order order = order_of(x);
  const auto is_stretched = [&](std::size_t axis) {
    return std::ranges::count(stretches, axis, &Stretch::axis) > 0;
  };
  if (!order.empty() && is_stretched(order.back()))
    std::ranges::stable_partition(order, is_stretched);
  for (const auto& stretch : std::views::reverse(stretches)) {
    const Element type = x.type;
    x = interpolated(call.planner, arranged(call.planner, std::move(x), type, order), order,
                     stretch, blend_of(stretch, call.attributes));
  }
  call.give(std::move(x));
}

bool is_plain(const Attributes& attributes) {
  return attributes.integer("antialias") == 0 && attributes.integer("exclude_outside") == 0 &&
         !attributes.text("coordinate_transformation_mode").starts_with("tf_") &&
         attributes.text("keep_aspect_ratio_policy", "stretch") == "stretch";
}

}  // namespace

std::span<const Op> resize_ops() {
  static constexpr auto kOps =
      std::to_array<Op>({{"Resize", "f*ki", resize, Role::computes, "f-", is_plain}});
  return kOps;
}

}  // namespace mezzo::provider
