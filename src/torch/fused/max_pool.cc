// max_pool2d on mezzo's kernel, which saves one byte for each result and not its input.

#include "kernels/conv/max_pool.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include "torch/fused/fused.h"
#include "torch/fused/images.h"
#include "torch/routes/functions.h"

namespace mezzo {
namespace {

struct PoolSettings {
  kernels::MaxPool pool;
  at::DimVector input_shape;
  at::DimVector output_shape;
};

std::pair<at::Tensor, at::Tensor> pool(const at::Tensor& input, const PoolSettings& settings) {
  RECORD_FUNCTION("mezzo::max_pool", {});
  const at::Tensor output = at::empty(settings.output_shape, input.options());
  const at::Tensor taps = at::empty(settings.output_shape, at::kByte);
  kernels::max_pool(settings.pool, images_at(input.const_data_ptr(), input),
                    images_at(output.mutable_data_ptr(), output),
                    taps.mutable_data_ptr<std::uint8_t>(), torch_threads());
  return {output, taps};
}

at::Tensor scatter_by_formula(const at::Tensor& gradient, const at::Tensor& taps,
                              const PoolSettings& settings) {
  const auto places = [&](const kernels::Slide& slide, const at::Tensor& tap, int64_t axis) {
    const at::Tensor starts =
        at::arange(settings.output_shape[axis]).mul(slide.stride).sub(slide.padding);
    return tap.add(axis == 2 ? starts.unsqueeze(1) : starts).clamp_min(0);
  };
  const auto& [down, across] = settings.pool;
  const at::Tensor wide = taps.to(at::kLong);
  const at::DimVector& shape = settings.input_shape;
  const at::Tensor indices = places(down, wide.div(across.taps, "floor"), 2)
                                 .mul(shape[3])
                                 .add(places(across, wide.remainder(across.taps), 3));
  const at::Tensor slopes = widen(gradient).flatten(2);
  return slopes.new_zeros({shape[0], shape[1], shape[2] * shape[3]})
      .scatter_add(2, indices.flatten(2), slopes)
      .view(shape);
}

struct MaxPool : Function<MaxPool> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const PoolSettings* settings) {
    auto [output, taps] = pool(input, *settings);
    save_typed(context, {taps});
    save_notes(context, *settings);
    return output;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const at::Tensor taps = saved_typed(context)[0].contiguous();
    const PoolSettings& settings = saved_notes<PoolSettings>(context);
    if (needs_formula(gradients)) return {scatter_by_formula(gradients[0], taps, settings), {}};
    RECORD_FUNCTION("mezzo::max_pool_backward", {});
    const at::Tensor gradient = gradients[0].contiguous();
    const at::Tensor result = at::empty(settings.input_shape, gradient.options());
    kernels::max_pool_backward(settings.pool, images_at(gradient.const_data_ptr(), gradient),
                               taps.const_data_ptr<std::uint8_t>(),
                               images_at(result.mutable_data_ptr(), result), torch_threads());
    return {result, {}};
  }
};

// (input, kernel_size, stride, padding, dilation, ceil_mode). Nothing for what is rare or wrong.
std::optional<kernels::Slide> slide_along(std::span<c10::IValue> a, size_t axis) {
  const auto setting = [&](size_t position, int64_t otherwise) -> int64_t {
    const c10::ArrayRef<c10::IValue> values = a[position].toListRef();
    if (values.size() > 2) return -1;
    return values.empty() ? otherwise : values[axis % values.size()].toInt();
  };
  const int64_t taps = setting(1, 0);
  const int64_t stride = setting(2, taps);
  const int64_t padding = setting(3, -1);
  if (taps < 1 || taps > 16 || stride < 1 || stride > 16 || padding < 0 || 2 * padding > taps ||
      setting(4, 0) != 1 ||
      a[0].toTensor().size(static_cast<int64_t>(2 + axis)) + (2 * padding) < taps) {
    return std::nullopt;
  }
  return kernels::Slide{.taps = static_cast<size_t>(taps),
                        .stride = static_cast<size_t>(stride),
                        .padding = static_cast<size_t>(padding)};
}

}  // namespace

bool fuse_max_pool(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const at::Tensor& input = a[0].toTensor();
  if (!is_16_bit(input.scalar_type()) || !fits_kernels(call) || input.dim() != 4 ||
      input.numel() == 0 || !input.is_contiguous() ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous || a[5].toBool()) {
    return false;
  }
  const auto down = slide_along(a, 0);
  const auto across = slide_along(a, 1);
  if (!down || !across) return false;
  const auto windows = [&](const kernels::Slide& slide, int64_t axis) {
    return static_cast<int64_t>(
        ((input.size(axis) + (2 * slide.padding) - slide.taps) / slide.stride) + 1);
  };
  const PoolSettings settings = {
      .pool = {.down = *down, .across = *across},
      .input_shape = at::DimVector(input.sizes()),
      .output_shape = {input.size(0), input.size(1), windows(*down, 2), windows(*across, 3)}};
  finish_with(call, [&](auto /*arguments*/) {
    return records_gradient(input) ? MaxPool::apply(input, &settings) : pool(input, settings).first;
  });
  return true;
}

}  // namespace mezzo
