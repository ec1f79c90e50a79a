// Each product is one of rows by columns, which are gathered a panel at a time.

#include <algorithm>

#include "kernels/gemm/narrow.h"
#include "onnx/io/elements.h"
#include "tune/sums/narrow_sums.h"
#include "tune/sums/windows.h"

namespace mezzo::onnx {
namespace {

using Index = std::int64_t;

constexpr auto kWidth = static_cast<Index>(kernels::kPanelWidth);

struct Products {
  Index count = 1;
  Index rows = 0;
  Index depth = 0;
  Index columns = 0;
  std::function<const float*(Index product)> left;
  // Writes `width` columns from `first` on into a panel.
  std::function<void(Index product, Index first, Index width, float* panel)> gather;
};

void multiply(const Products& products, const SumJob& job) {
  const Index panels = (products.columns + kWidth - 1) / kWidth;
  const bool is_ragged = job.summation.vectorized && products.depth % job.summation.step != 0;
  const int step = is_ragged ? 1 : job.summation.step;
  kernels::for_each_task(job.threads, products.count * panels, [&](std::size_t task) {
    const Index product = static_cast<Index>(task) / panels;
    const Index first = static_cast<Index>(task) % panels * kWidth;
    const Index width = std::min(kWidth, products.columns - first);
    kernels::Scratch scratch;
    float* panel = scratch.floats((products.depth + products.rows) * kWidth);
    float* sums = panel + (products.depth * kWidth);
    if (width < kWidth) std::fill(panel, sums, 0.0F);
    products.gather(product, first, width, panel);
    kernels::multiply_in_fp16(products.left(product), products.rows, panel, products.depth, step,
                              sums);
    float* results = job.result + (product * products.rows * products.columns) + first;
    for (Index row = 0; row < products.rows; ++row)
      std::copy_n(sums + (row * kWidth), width, results + (row * products.columns));
  });
}

void gather_columns(const float* matrix, Index depth, Index pitch, Index column_pitch, Index width,
                    float* panel) {
  for (Index k = 0; k < depth; ++k) {
    if (column_pitch == 1 && width == kWidth) {
      std::copy_n(matrix + (k * pitch), kWidth, panel + (k * kWidth));
      continue;
    }
    for (Index j = 0; j < width; ++j)
      panel[(k * kWidth) + j] = matrix[(k * pitch) + (j * column_pitch)];
  }
}

// Where the element `index` of `whole` lies in a `part` that is broadcast to it.
Index broadcast_from(Index index, std::span<const Index> whole, std::span<const Index> part) {
  Index place = 0;
  Index pitch = 1;
  for (std::size_t i = 1; i <= part.size(); ++i) {
    const Index size = part[part.size() - i];
    place += index % whole[whole.size() - i] % size * pitch;
    index /= whole[whole.size() - i];
    pitch *= size;
  }
  return place;
}

std::span<const Index> batch_axes(const Shape& shape) {
  return std::span(shape).first(shape.size() - std::min<std::size_t>(2, shape.size()));
}

// One row for each filter, with the channels of a tap side by side, as WebGPU has them.
std::vector<float> filters_by_tap(const Operands::Tensor& weights, bool transposed, Index groups) {
  const Index taps = count_of(std::span(weights.shape).subspan(2));
  const Index outer = weights.shape[0] / groups;
  const Index inner = weights.shape[1];
  std::vector<float> filters(count_of(weights.shape));
  const float* next = weights.data;
  for (Index i = 0; i < weights.shape[0]; ++i) {
    for (Index j = 0; j < inner; ++j) {
      const Index filter = transposed ? (i / outer * inner) + j : i;
      const Index channels = transposed ? outer : inner;
      for (Index tap = 0; tap < taps; ++tap)
        filters[(((filter * taps) + tap) * channels) + (transposed ? i % outer : j)] = *next++;
    }
  }
  return filters;
}

}  // namespace

void emulate_matmul(const SumJob& job) {
  const auto& [exact, a, b, unused, axes] = job.operands;
  const Index rows = a.shape.size() > 1 ? a.shape.end()[-2] : 1;
  const Index depth = a.shape.back();
  const Index columns = b.shape.size() > 1 ? b.shape.back() : 1;
  const auto batch = std::span(exact.shape)
                         .first(std::max(batch_axes(a.shape).size(), batch_axes(b.shape).size()));
  const auto matrix = [&](const Operands::Tensor& factor, Index product, Index size) {
    return factor.data + (broadcast_from(product, batch, batch_axes(factor.shape)) * size);
  };
  multiply({.count = count_of(batch),
            .rows = rows,
            .depth = depth,
            .columns = columns,
            .left = [&](Index product) { return matrix(a, product, rows * depth); },
            .gather =
                [&](Index product, Index first, Index width, float* panel) {
                  gather_columns(matrix(b, product, depth * columns) + first, depth, columns, 1,
                                 width, panel);
                }},
           job);
}

void emulate_gemm(const SumJob& job) {
  const auto& [exact, a, b, bias, axes] = job.operands;
  const auto number = [&](const char* name) {
    return static_cast<float>(number_of(*job.node, name).value_or(0));
  };
  const Index rows = exact.shape[0];
  const Index columns = exact.shape[1];
  const Index depth = count_of(a.shape) / rows;
  std::vector<float> left(a.data, a.data + (rows * depth));
  if (number("transA") != 0) {
    for (Index i = 0; i < rows * depth; ++i) left[i] = a.data[(i % depth * rows) + (i / depth)];
  }
  const Index pitch = number("transB") != 0 ? 1 : columns;
  const Index column_pitch = number("transB") != 0 ? depth : 1;
  multiply({.rows = rows,
            .depth = depth,
            .columns = columns,
            .left = [&](Index) { return left.data(); },
            .gather =
                [&](Index, Index first, Index width, float* panel) {
                  gather_columns(b.data + (first * column_pitch), depth, pitch, column_pitch, width,
                                 panel);
                }},
           job);
  const float alpha = number("alpha");
  const float beta = number("beta");
  for (Index i = 0; i < rows * columns; ++i) {
    job.result[i] *= alpha;
    if (bias.data != nullptr && beta != 0)
      job.result[i] += beta * bias.data[broadcast_from(i, exact.shape, bias.shape)];
  }
}

void emulate_convolution(const SumJob& job) {
  const auto& [exact, images, weights, bias, axes] = job.operands;
  const auto spatial = [](const Shape& shape) { return std::span(shape).subspan(2); };
  const Windows windows(*job.node, spatial(images.shape), spatial(exact.shape),
                        spatial(weights.shape));
  const auto groups = static_cast<Index>(number_of(*job.node, "group").value_or(1));
  const auto filters = filters_by_tap(weights, is_any_of(*job.node, "ConvTranspose"), groups);
  const Index taps = count_of(spatial(weights.shape));
  const Index pixels = count_of(spatial(images.shape));
  const Index channels = images.shape[1] / groups;
  Products products = {.count = exact.shape[0] * groups,
                       .rows = exact.shape[1] / groups,
                       .depth = taps * channels,
                       .columns = count_of(spatial(exact.shape))};
  products.left = [&](Index product) {
    return &filters[product % groups * products.rows * products.depth];
  };
  products.gather = [&](Index product, Index first, Index width, float* panel) {
    std::vector<Index> places(width * taps);
    for (Index j = 0; j < width; ++j)
      windows.places_for(first + j, std::span(places).subspan(j * taps, taps));
    for (Index k = 0; k < products.depth; ++k) {
      const float* image = images.data + (((product * channels) + (k % channels)) * pixels);
      const Index* place = &places[k / channels];
      for (Index j = 0; j < width; ++j, place += taps)
        panel[(k * kWidth) + j] = *place < 0 ? 0 : image[*place];
    }
  };
  multiply(products, job);
  for (Index row = 0; bias.data != nullptr && row < products.count * products.rows; ++row) {
    for (float& result : std::span(job.result + (row * products.columns), products.columns))
      result += bias.data[row % exact.shape[1]];
  }
}

}  // namespace mezzo::onnx
