#include "provider/ops/filtering.h"

#include <algorithm>

#include "provider/ops/product.h"
#include "provider/program/copy.h"

namespace mezzo::provider {
namespace {

// Moves `count` axes from `first` on to the end.
Order moved_last(std::size_t rank, std::ptrdiff_t first, std::ptrdiff_t count) {
  Order order = row_major(rank);
  std::rotate(order.begin() + first, order.begin() + first + count, order.end());
  return order;
}

// Each channel once for each of its filters.
Tensor repeated_channels(Planner& planner, Tensor image, std::size_t channels) {
  Shape shape = image.shape;
  if (shape[1] == channels) return image;
  const Element type = image.type;
  image = with_axis(std::move(image), 2);
  image.shape[2] = channels / shape[1];
  shape[1] = channels;
  return reshaped(planner,
                  arranged(planner, std::move(image), type, moved_last(shape.size() + 1, 1, 2)),
                  shape);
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
  const Order order = moved_last(image.rank(), 1, 2);
  return is_ready ? std::move(image)
                  : padded(planner, std::move(image), margins, Element::bf16, order);
}

}  // namespace

Tensor pack_filters(Planner& planner, Tensor filters, const Filtering& filtering) {
  const std::size_t rank = filters.rank();
  if (filtering.is_depthwise()) {
    Tensor widened = planner.allocate(Element::fp32, filters.shape, moved_last(rank, 1, 2));
    copy(planner, std::move(filters), widened);
    return widened;
  }
  Margins margins(rank);
  margins.after[3] = static_cast<std::int64_t>(filtering.padding());
  const Order order = moved_last(rank, 3, 1);
  filters = permuted(padded(planner, std::move(filters), margins, Element::bf16, order), order);
  Shape shape = part_of(filters.shape, 0, 3);
  shape.push_back(count_of(part_of(filters.shape, 3, rank)));
  return packed(planner, transposed(reshaped(planner, std::move(filters), shape)));
}

Tensor prepared_image(Planner& planner, Tensor image, const std::vector<Slide>& slides,
                      const Filtering& filtering, std::size_t channels) {
  return filtering.is_depthwise() ? repeated_channels(planner, std::move(image), channels)
                                  : padded_image(planner, std::move(image), slides, filtering);
}

Tensor filtered(Planner& planner, const Tensor& image, const std::vector<Slide>& slides,
                const Filters& filters) {
  if (filters.filtering.is_depthwise())
    return folded_windows(planner, image, slides, kernels::Folding::weighted_sum, filters.packed);
  const Shape shape = result_shape(image.shape[0], filters.channels, slides);
  const Order order = channels_last(shape.size());
  Product product = {.sizes = permuted(dense_tensor(Element::fp32, shape, order), order).shape,
                     .rows = without_axis(without_axis(image, 1), 1),
                     .run_length = image.shape[2],
                     .row_size = image.shape[2],
                     .right = filters.packed,
                     .is_weight = filters.is_weight,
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

}  // namespace mezzo::provider
