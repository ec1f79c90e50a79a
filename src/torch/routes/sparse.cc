#include "torch/routes/sparse.h"

#include "torch/routes/functions.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

bool is_sparse(const c10::IValue& value) {
  return value.isTensor() && has_sparse_layout(value.toTensor());
}

}  // namespace

bool has_sparse_layout(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::sparse_ks | c10::sparse_csr_ks);
}

bool is_sparse_product(const Call& call) {
  return call.facts().multiplies && std::ranges::any_of(call.arguments(), is_sparse) &&
         std::ranges::none_of(call.op().schema().arguments(), &c10::Argument::is_out);
}

void run_sparse_product(Call& call) {
  const at::ScalarType type = data_type(call);
  const bool in_place = call.op().schema().is_mutable();
  for (c10::IValue& argument : call.arguments().subspan(in_place ? 1 : 0)) {
    if (!is_sparse(argument) || !is_16_bit(argument.toTensor().scalar_type())) continue;
    argument = cast_for_sparse_gradient(argument.toTensor(), at::kFloat);
  }
  run_accumulation(call);
  if (!in_place) call.results()[0] = call.results()[0].toTensor().to(type);
}

void run_sparse_sum(Call& call) {
  const at::Tensor tensor = call.arguments()[0].toTensor();
  const bool sums = tensor.is_sparse() && is_16_bit(tensor.scalar_type()) && !tensor.is_coalesced();
  if (sums) call.arguments()[0] = cast_for_sparse_gradient(tensor, at::kFloat);
  call.run();
  if (!sums) return;
  call.results()[0] = cast_for_sparse_gradient(call.results()[0].toTensor(), tensor.scalar_type());
}

}  // namespace mezzo
