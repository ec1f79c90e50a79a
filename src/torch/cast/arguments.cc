#include "torch/cast/arguments.h"

#include "torch/cast/masks.h"
#include "torch/cast/numbers.h"
#include "torch/cast/operand_casts.h"
#include "torch/cast/softmax.h"
#include "torch/routes/cells.h"
#include "torch/routes/routes.h"
#include "torch/routes/sparse.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

constexpr at::ScalarType kNone = at::ScalarType::Undefined;

at::ScalarType wider(at::ScalarType a, at::ScalarType b) {
  return a == kNone || a == b ? b : at::kFloat;
}

at::Tensor cast_tensor(const at::Tensor& tensor, Role role, Dtype dtype, const Call& call,
                       OperandCasts& operands) {
  const bool on_cpu = call.device() == at::kCPU;
  const at::ScalarType type = scalar_type(dtype);
  // A GPU's norms have kernels for weights in the data's type, unless they keep statistics.
  const bool stays_narrow =
      !on_cpu && tensor.scalar_type() == type && !call.facts().keeps_statistics;
  if (role == Role::parameter && !stays_narrow) return widen(tensor);
  if (tensor.scalar_type() == type) return tensor;
  if (role == Role::mask && on_cpu) return widen(tensor);
  if (role == Role::mask || (role == Role::fill && tensor.dim() == 0)) {
    return saturated(tensor, dtype);
  }
  if (call.has_sparse_gradient() || has_sparse_layout(tensor)) {
    return cast_for_sparse_gradient(tensor, type);
  }
  if (!call.facts().multiplies) {
    const bool may_mask = dtype != Dtype::fp32 && may_be_fp32_mask(tensor);
    return (may_mask ? raised_into_range(tensor, dtype) : tensor).to(type);
  }
  // An einsum of one operand may return a view of it.
  if (call.facts().name == "aten::einsum" && call.arguments()[1].toListRef().size() == 1) {
    return tensor.to(type);
  }
  const at::Tensor saved = saved_probabilities(tensor, type);
  return saved.defined() ? saved : operands.add(tensor);
}

}  // namespace

// A GPU's ops also take numbers that lie on the CPU.
bool is_castable(const at::Tensor& tensor, const Call& call) {
  return tensor.defined() && find_dtype(tensor.scalar_type()) &&
         (tensor.device().type() == call.device() || (tensor.is_cpu() && tensor.dim() == 0));
}

Arrivals survey(const Call& call) {
  Arrivals arrivals;
  at::ScalarType widest_scalar = kNone;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const Role role = call.facts().roles[i];
    if (role == Role::written) arrivals.writes = true;
    if (role != Role::input && role != Role::fill && role != Role::written) continue;
    for_each_tensor(call.arguments()[i], [&](const at::Tensor& tensor) {
      if (!is_castable(tensor, call)) return;
      const at::ScalarType type = tensor.scalar_type();
      if (arrivals.data == kNone) arrivals.data = type;
      if (role == Role::written && arrivals.written == kNone) arrivals.written = type;
      at::ScalarType& widest = tensor.dim() > 0 ? arrivals.widest : widest_scalar;
      widest = wider(widest, type);
    });
  }
  if (arrivals.widest == kNone) arrivals.widest = widest_scalar;
  const bool in_place = arrivals.written != kNone && !call.facts().custom;
  arrivals.followed = in_place ? arrivals.written : arrivals.widest;
  return arrivals;
}

void cast_arguments(Call& call, at::ScalarType type, bool tensors) {
  const Dtype dtype = find_dtype(type).value_or(Dtype::fp32);
  const NoAutocast no_autocast;
  fit_numbers(call, dtype);
  if (!tensors) return;
  OperandCasts operands(scalar_type(dtype));
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const Role role = call.facts().roles[i];
    if (role == Role::other || role == Role::written || role == Role::statistic) continue;
    if (dtype != Dtype::fp32 && is_state_of_cell(call, i)) continue;
    if (call.facts().multiplies && call.device() == at::kCUDA)
      operands.add_if_flat(call.arguments()[i]);
    map_tensors(call.arguments()[i], [&](const at::Tensor& tensor) {
      return is_castable(tensor, call) ? cast_tensor(tensor, role, dtype, call, operands) : tensor;
    });
  }
  operands.run();
}

void cast_results(Call& call, at::ScalarType type) {
  // What a norm returns beside its output are statistics.
  const size_t count = call.facts().fp32_inside ? 1 : call.results().size();
  for (size_t i = 0; i < count; ++i) {
    if (call.op().schema().returns()[i].alias_info() != nullptr &&
        call.op().schema().is_mutable()) {
      continue;
    }
    map_tensors(call.results()[i], [&](const at::Tensor& tensor) {
      return is_castable(tensor, call) ? tensor.to(type) : tensor;
    });
  }
}

}  // namespace mezzo
