#include "torch/routes/convolution_methods.h"

#include <algorithm>
#include <array>

#include "kernels/conv/depthwise.h"
#include "kernels/conv/direct.h"
#include "kernels/conv/winograd.h"
#include "kernels/gemm/gemm.h"
#include "torch/fused/images.h"
#include "torch/routes/functions.h"
#include "torch/routes/widening.h"

namespace mezzo {
namespace {

using Tensors = ConvolutionTensors;

size_t size_of(const at::Tensor& tensor, int64_t axis) {
  return static_cast<size_t>(tensor.size(axis));
}

kernels::Images read(const at::Tensor& tensor, const Tensors& t) {
  return images_at(tensor.const_data_ptr(), tensor, t.channels_last);
}

kernels::WrittenImages written(const at::Tensor& tensor, const Tensors& t) {
  return images_at(tensor.mutable_data_ptr(), tensor, t.channels_last);
}

bool all_are(at::IntArrayRef values, int64_t wanted) {
  return std::ranges::all_of(values, [=](int64_t value) { return value == wanted; });
}

bool is_plain(const at::Tensor& weight, const Geometry& g, int64_t taps) {
  return !g.transposed && all_are(weight.sizes().slice(2), taps) && all_are(g.stride, 1) &&
         all_are(g.dilation, 1) && g.groups == 1 && std::ranges::max(g.padding) < taps;
}

kernels::Filters filters_of(const Tensors& t, const Geometry& g) {
  const auto slide = [&](int64_t axis) {
    return kernels::Slide{.taps = size_of(t.weight, 2 + axis),
                          .stride = static_cast<size_t>(g.stride[axis]),
                          .padding = static_cast<size_t>(g.padding[axis]),
                          .dilation = static_cast<size_t>(g.dilation[axis])};
  };
  return {.down = slide(0), .across = slide(1), .weights = const_span(t.weight)};
}

// With the channels first, oneDNN spends about half of its time on changing layouts.
struct Direct {
  // A band has whole rows, and all those that a dilated filter spans.
  static bool suits(const at::Tensor& input, const at::Tensor& weight, const Geometry& g) {
    const at::ScalarType type = input.scalar_type();
    return !widens(type) && has_own_products(type) && g.groups == 1 && g.dilation[0] <= 4 &&
           weight.size(2) * weight.size(3) <= 256 &&
           layout_of_convolution(input, weight) == at::MemoryFormat::Contiguous &&
           TORCH_GUARD_OR_FALSE(input.sym_size(3).sym_gt(1)) &&
           TORCH_GUARD_OR_FALSE(input.sym_size(3).sym_le(2048));
  }
  static void write_output(const Tensors& t, const Geometry& g, const at::Tensor& bias) {
    (g.transposed ? kernels::convolve_transposed : kernels::convolve)(
        filters_of(t, g), read(t.input, t), floats_or_null(bias), written(t.output, t),
        torch_threads());
  }
  static void write_input(const Tensors& t, const Geometry& g) {
    (g.transposed ? kernels::convolve : kernels::convolve_transposed)(
        filters_of(t, g), read(t.output, t), nullptr, written(t.input, t), torch_threads());
  }
  static void write_weight(const Tensors& t, const Geometry& g) {
    kernels::filter_gradient(filters_of(t, g), read(g.transposed ? t.output : t.input, t),
                             read(g.transposed ? t.input : t.output, t),
                             t.weight.mutable_data_ptr(), torch_threads());
  }
};

struct Winograd {
  // With few channels the transforms cost more than they save, and bf16 instructions gain more.
  static bool suits(const at::Tensor& input, const at::Tensor& weight, const Geometry& g) {
    return widens(input.scalar_type()) && is_plain(weight, g, 3) &&
           std::min(weight.size(0), weight.size(1)) >= 12;
  }
  static kernels::Padding padding(const Geometry& g) {
    return {.rows = static_cast<size_t>(g.padding[0]),
            .columns = static_cast<size_t>(g.padding[1])};
  }
  static void write_output(const Tensors& t, const Geometry& g, const at::Tensor& bias) {
    kernels::winograd(read(t.input, t), const_span(t.weight), floats_or_null(bias), padding(g),
                      written(t.output, t), torch_threads());
  }
  static void write_input(const Tensors& t, const Geometry& g) {
    kernels::winograd_input_gradient(read(t.output, t), const_span(t.weight), padding(g),
                                     written(t.input, t), torch_threads());
  }
  static void write_weight(const Tensors& t, const Geometry& g) {
    kernels::winograd_filter_gradient(read(t.input, t), read(t.output, t), padding(g),
                                      t.weight.mutable_data_ptr<float>(), torch_threads());
  }
};

struct Depthwise {
  // Each thread keeps a panel of channels of a whole image.
  static bool suits(const at::Tensor& input, const at::Tensor& weight, const Geometry& g) {
    return !g.transposed && g.groups >= 8 && weight.size(0) == g.groups && weight.size(1) == 1 &&
           TORCH_GUARD_OR_FALSE((input.sym_size(2) * input.sym_size(3)).sym_le(1 << 16));
  }
  static void write_output(const Tensors& t, const Geometry& g, const at::Tensor& bias) {
    kernels::depthwise(filters_of(t, g), read(t.input, t), floats_or_null(bias),
                       written(t.output, t), torch_threads());
  }
  static void write_input(const Tensors& t, const Geometry& g) {
    kernels::depthwise_input_gradient(filters_of(t, g), read(t.output, t), written(t.input, t),
                                      torch_threads());
  }
  static void write_weight(const Tensors& t, const Geometry& g) {
    kernels::depthwise_filter_gradient(filters_of(t, g), read(t.input, t), read(t.output, t),
                                       t.weight.mutable_data_ptr<float>(), torch_threads());
  }
};

// A 1 by 1 filter is a matrix product: one for each image, or with the channels last one for all.
struct Pointwise {
  static bool suits(const at::Tensor& /*input*/, const at::Tensor& weight, const Geometry& g) {
    return is_plain(weight, g, 1);
  }

  struct Products {
    size_t batch;
    size_t pixels;
    bool channels_last;

    explicit Products(const Tensors& t)
        : batch(size_of(t.input, 0)),
          pixels(size_of(t.input, 2) * size_of(t.input, 3)),
          channels_last(t.channels_last || pixels == 1) {
      if (channels_last) pixels *= std::exchange(batch, 1);
    }

    // Channels by pixels.
    [[nodiscard]] kernels::Matrices of(const at::Tensor& images) const {
      return {.data = images.const_data_ptr(),
              .dtype = dtype_of(images),
              .batch_stride = size_of(images, 1) * pixels,
              .row_stride = channels_last ? 1 : pixels,
              .column_stride = channels_last ? size_of(images, 1) : 1};
    }

    void mix(const kernels::Matrices& weight, const at::Tensor& from, const float* bias,
             const at::Tensor& to) const {
      kernels::Gemm gemm = {.batch = batch,
                            .rows = size_of(to, 1),
                            .columns = pixels,
                            .depth = size_of(from, 1),
                            .left = weight,
                            .right = of(from),
                            .addend = {.data = bias, .row_stride = 1},
                            .result = {.data = to.mutable_data_ptr(), .dtype = dtype_of(to)}};
      if (channels_last) {
        std::swap(gemm.rows, gemm.columns);
        gemm.left = std::exchange(gemm.right, weight.transposed()).transposed();
        gemm.addend = gemm.addend.transposed();
      }
      kernels::multiply(gemm, torch_threads());
    }
  };

  static kernels::Matrices matrix_of(const at::Tensor& weight) {
    return {.data = weight.const_data_ptr(),
            .dtype = dtype_of(weight),
            .row_stride = size_of(weight, 1),
            .column_stride = 1};
  }
  static void write_output(const Tensors& t, const Geometry& /*g*/, const at::Tensor& bias) {
    Products(t).mix(matrix_of(t.weight), t.input, floats_or_null(bias), t.output);
  }
  static void write_input(const Tensors& t, const Geometry& /*g*/) {
    Products(t).mix(matrix_of(t.weight).transposed(), t.output, nullptr, t.input);
  }
  static void write_weight(const Tensors& t, const Geometry& /*g*/) {
    const Products products(t);
    const kernels::Matrices slopes = products.of(t.output);
    const kernels::Matrices inputs = products.of(t.input).transposed();
    for (size_t i = 0; i < products.batch; ++i) {
      kernels::multiply({.rows = size_of(t.weight, 0),
                         .columns = size_of(t.weight, 1),
                         .depth = products.pixels,
                         .left = slopes.advanced(i * slopes.batch_stride),
                         .right = inputs.advanced(i * inputs.batch_stride),
                         .addend = i == 0 ? kernels::Matrices{} : matrix_of(t.weight),
                         .result = {.data = t.weight.mutable_data_ptr()}},
                        torch_threads());
    }
  }
};

template <class Kind>
constexpr ConvolutionMethod method_of(bool rounds_weight = false) {
  return {.suits = Kind::suits,
          .write_output = Kind::write_output,
          .write_input = Kind::write_input,
          .write_weight = Kind::write_weight,
          .rounds_weight = rounds_weight};
}

constexpr std::array kMethods = {method_of<Direct>(/*rounds_weight=*/true), method_of<Winograd>(),
                                 method_of<Depthwise>(), method_of<Pointwise>()};

}  // namespace

at::MemoryFormat layout_of_convolution(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = weight.suggest_memory_format();
  return format == at::MemoryFormat::ChannelsLast ? format : input.suggest_memory_format();
}

const ConvolutionMethod* find_method(const at::Tensor& input, const at::Tensor& weight,
                                     const Geometry& geometry) {
  const auto* const found = std::ranges::find_if(kMethods, [&](const ConvolutionMethod& method) {
    return method.suits(input, weight, geometry);
  });
  return found == kMethods.end() ? nullptr : found;
}

}  // namespace mezzo
