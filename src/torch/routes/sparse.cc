#include "torch/routes/sparse.h"

#include <ATen/SparseCsrTensorUtils.h>

#include "torch/routes/functions.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

bool is_sparse(const c10::IValue& value) {
  return value.isTensor() &&
         value.toTensor().key_set().has_any(c10::sparse_ks | c10::sparse_csr_ks);
}

// A product may give its sparse operand a dense gradient, which a cast's backward would refuse.
class SparseGradient final : public torch::autograd::FunctionPreHook {
 public:
  explicit SparseGradient(const at::Tensor& operand) : layout_(operand.layout()) {
    if (layout_ == at::kSparseBsr || layout_ == at::kSparseBsc) {
      block_ = at::sparse_csr::getBlockSize(operand);
    }
  }

  variable_list operator()(const variable_list& gradients) override {
    const at::Tensor& gradient = gradients[0];
    if (!gradient.defined() || gradient.layout() == layout_) return gradients;
    return {gradient.to_sparse(layout_, block_.empty()
                                            ? at::OptionalIntArrayRef()
                                            : at::OptionalIntArrayRef(at::IntArrayRef(block_)))};
  }

 private:
  at::Layout layout_;
  at::DimVector block_;
};

}  // namespace

bool is_sparse_product(const Call& call) {
  return call.facts().multiplies && std::ranges::any_of(call.arguments(), is_sparse) &&
         std::ranges::none_of(call.op().schema().arguments(), &c10::Argument::is_out);
}

void run_sparse_product(Call& call) {
  const at::ScalarType type = data_type(call);
  const bool in_place = call.op().schema().is_mutable();
  for (c10::IValue& argument : call.arguments().subspan(in_place ? 1 : 0)) {
    if (!is_sparse(argument) || !is_16_bit(argument.toTensor().scalar_type())) continue;
    const at::Tensor wide = widen(argument.toTensor());
    if (wide.grad_fn()) wide.grad_fn()->add_pre_hook(std::make_unique<SparseGradient>(wide));
    argument = wide;
  }
  run_accumulation(call);
  if (!in_place) call.results()[0] = call.results()[0].toTensor().to(type);
}

}  // namespace mezzo
