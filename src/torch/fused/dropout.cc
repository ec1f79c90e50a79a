#include "torch/fused/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randint.h>

#include <mutex>

#include "torch/fused/fused.h"
#include "torch/routes/graph_ops.h"

namespace mezzo {
namespace {

at::Tensor drop(const at::Tensor& input, double probability, const std::optional<at::Tensor>& key,
                c10::SymIntArrayRef strides) {
  at::Tensor output = at::empty_strided_symint(input.sym_sizes(), strides, input.options());
  if (output.is_meta()) return output;
  const at::Tensor source = same_layout(input, output) ? input : output.copy_(input);
  kernels::drop(Draw{.probability = probability, .key = key}.for_kernel(), const_span(source),
                output.mutable_data_ptr(), torch_threads());
  return output;
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  define_graph_op(
      library, "dropout(Tensor input, float probability, Tensor? key, SymInt[] strides) -> Tensor",
      torch::CppFunction(drop));
}

struct Mask {
  Draw draw;
  at::SymDimVector strides;
};

struct Dropout : Function<Dropout> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Mask* mask) {
    save_notes(context, *mask);
    return call_graph_op<drop>("mezzo::dropout", input, mask->draw.probability, mask->draw.key,
                               c10::SymIntArrayRef(mask->strides));
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const Mask& mask = saved_notes<Mask>(context);
    return {dropped(gradients[0], mask.draw, mask.strides), {}};
  }
};

}  // namespace

bool draws_own_mask(double probability, const c10::SymInt& elements) {
  constexpr int64_t kFewest = int64_t{1} << 14;
  return probability > 0 && probability < 1 && TORCH_GUARD_OR_FALSE(elements.sym_ge(kFewest));
}

kernels::Dropout Draw::for_kernel() const {
  return {.probability = probability,
          .key = key ? static_cast<std::uint64_t>(*key->const_data_ptr<int64_t>()) : 0};
}

Draw draw_dropout(double probability, const at::Tensor& input) {
  if (probability == 0) return {};
  if (is_traced(input)) {
    return {.probability = probability,
            .key = at::randint(int64_t{1} << 62, {1}, input.options().dtype(at::kLong))};
  }
  const at::Tensor key = at::detail::empty_cpu({1}, at::kLong);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  *key.mutable_data_ptr<int64_t>() =
      static_cast<int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
  return {.probability = probability, .key = key};
}

at::Tensor dropped(const at::Tensor& tensor, const Draw& draw, c10::SymIntArrayRef strides) {
  if (is_traced(tensor) || (allows_functions(tensor) && is_on_host(tensor))) {
    const Mask mask = {.draw = draw, .strides = at::SymDimVector(strides)};
    return Dropout::apply(tensor, &mask);
  }
  // Made past the dispatcher, so that it is plain memory under any mode or transform.
  const at::Tensor factors =
      at::detail::empty_strided_cpu(tensor.sizes(), C10_AS_INTARRAYREF_SLOW(strides), at::kFloat);
  std::fill_n(factors.mutable_data_ptr<float>(), factors.numel(), 1.0F);
  kernels::drop(draw.for_kernel(), const_span(factors), factors.mutable_data_ptr(),
                torch_threads());
  return tensor.mul(factors).to(tensor.scalar_type());
}

// (input, probability, train)
bool fuse_dropout(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  const at::Tensor& input = a[0].toTensor();
  if (!a[2].toBool() || !fits_graph_ops(call) || !find_dtype(input.scalar_type()) ||
      !draws_own_mask(a[1].toDouble(), input.sym_numel())) {
    return false;
  }
  finish_with(call, [&](auto /*arguments*/) {
    const at::SymDimVector strides(at::empty_like(input).sym_strides());
    return dropped(input, draw_dropout(a[1].toDouble(), input), strides);
  });
  return true;
}

}  // namespace mezzo
