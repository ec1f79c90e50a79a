// max_pool2d on mezzo's kernel, which saves one byte for each result and not its input.

#include "kernels/conv/max_pool.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include "torch/fused/fused.h"
#include "torch/fused/images.h"
#include "torch/routes/graph_ops.h"

namespace mezzo {
namespace {

// The ops take the window as its taps, its stride and its padding, down and then across.
using Window = std::array<int64_t, 6>;

kernels::MaxPool pool_of(at::IntArrayRef window) {
  TORCH_CHECK(window.size() == 6, "a window has six numbers");
  const auto slide = [&](size_t first) {
    return kernels::Slide{.taps = static_cast<size_t>(window[first]),
                          .stride = static_cast<size_t>(window[first + 1]),
                          .padding = static_cast<size_t>(window[first + 2])};
  };
  return {.down = slide(0), .across = slide(3)};
}

// The results, and the tap that each came from.
std::tuple<at::Tensor, at::Tensor> pool(const at::Tensor& given, at::IntArrayRef window) {
  const kernels::MaxPool problem = pool_of(window);
  at::SymDimVector shape(given.sym_sizes());
  for (const size_t axis : {0, 1}) {
    const at::IntArrayRef slide = window.slice(3 * axis, 3);
    shape[2 + axis] = ((shape[2 + axis] + (2 * slide[2]) - slide[0]) / slide[1]) + 1;
  }
  const at::Tensor output = at::empty_symint(shape, given.options());
  const at::Tensor taps = at::empty_symint(shape, given.options().dtype(at::kByte));
  if (output.is_meta()) return {output, taps};
  RECORD_FUNCTION("mezzo::max_pool", {});
  const at::Tensor input = given.contiguous();
  kernels::max_pool(problem, images_at(input.const_data_ptr(), input),
                    images_at(output.mutable_data_ptr(), output),
                    taps.mutable_data_ptr<std::uint8_t>(), torch_threads());
  return {output, taps};
}

at::Tensor scatter(const at::Tensor& given, const at::Tensor& taps, at::IntArrayRef window,
                   c10::SymIntArrayRef shape) {
  at::Tensor result = at::empty_symint(shape, given.options());
  if (result.is_meta()) return result;
  RECORD_FUNCTION("mezzo::max_pool_backward", {});
  const at::Tensor gradient = given.contiguous();
  kernels::max_pool_backward(pool_of(window), images_at(gradient.const_data_ptr(), gradient),
                             taps.contiguous().const_data_ptr<std::uint8_t>(),
                             images_at(result.mutable_data_ptr(), result), torch_threads());
  return result;
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  define_graph_op(library, "max_pool(Tensor input, int[] window) -> (Tensor, Tensor)",
                  torch::CppFunction(pool));
  define_graph_op(
      library,
      "max_pool_backward(Tensor gradient, Tensor taps, int[] window, SymInt[] shape) -> Tensor",
      torch::CppFunction(scatter));
}

at::Tensor scatter_by_formula(const at::Tensor& gradient, const at::Tensor& taps,
                              at::IntArrayRef window, at::IntArrayRef shape) {
  const auto places = [&](const kernels::Slide& slide, const at::Tensor& tap, int64_t axis) {
    const at::Tensor starts = at::arange(taps.size(axis)).mul(slide.stride).sub(slide.padding);
    return tap.add(axis == 2 ? starts.unsqueeze(1) : starts).clamp_min(0);
  };
  const auto [down, across] = pool_of(window);
  const at::Tensor wide = taps.to(at::kLong);
  const at::Tensor indices = places(down, wide.div(across.taps, "floor"), 2)
                                 .mul(shape[3])
                                 .add(places(across, wide.remainder(across.taps), 3));
  const at::Tensor slopes = widen(gradient).flatten(2);
  return slopes.new_zeros({shape[0], shape[1], shape[2] * shape[3]})
      .scatter_add(2, indices.flatten(2), slopes)
      .view(shape);
}

struct MaxPool : Function<MaxPool> {
  using Notes = std::pair<Window, at::SymDimVector>;  // With the input's shape.

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Window* window) {
    auto [output, taps] = call_graph_op<pool>("mezzo::max_pool", input, at::IntArrayRef(*window));
    save_typed(context, {taps});
    save_notes(context, Notes(*window, input.sym_sizes()));
    return output;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const at::Tensor taps = saved_typed(context)[0];
    const auto& [window, shape] = saved_notes<Notes>(context);
    if (graph_op_needs_formula(gradients)) {
      return {scatter_by_formula(gradients[0], taps, window, C10_AS_INTARRAYREF_SLOW(shape)), {}};
    }
    return {call_graph_op<scatter>("mezzo::max_pool_backward", gradients[0], taps,
                                   at::IntArrayRef(window), c10::SymIntArrayRef(shape)),
            {}};
  }
};

// (input, kernel_size, stride, padding, dilation, ceil_mode). Nothing for what is rare or wrong.
std::optional<std::array<int64_t, 3>> slide_along(std::span<c10::IValue> a, size_t axis) {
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
      !TORCH_GUARD_OR_FALSE(a[0].toTensor().sym_sizes()[2 + axis].sym_ge(taps - (2 * padding)))) {
    return std::nullopt;
  }
  return std::array{taps, stride, padding};
}

}  // namespace

bool fuse_max_pool(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const at::Tensor& input = a[0].toTensor();
  if (!is_16_bit(input.scalar_type()) || !fits_graph_ops(call) || input.dim() != 4 ||
      !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_gt(0)) || !input.is_contiguous_or_false() ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous || a[5].toBool()) {
    return false;
  }
  const auto down = slide_along(a, 0);
  const auto across = slide_along(a, 1);
  if (!down || !across) return false;
  Window window{};
  std::ranges::copy(*across, std::ranges::copy(*down, window.begin()).out);
  finish_with(call, [&](auto /*arguments*/) {
    if (records_gradient(input)) return MaxPool::apply(input, &window);
    return std::get<0>(call_graph_op<pool>("mezzo::max_pool", input, at::IntArrayRef(window)));
  });
  return true;
}

}  // namespace mezzo
