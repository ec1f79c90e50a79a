#include "torch/masters/edits.h"

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <span>
#include <vector>

#include "torch/cast/call.h"
#include "torch/cast/region.h"
#include "torch/masters/values.h"
#include "torch/step/scaled_gradients.h"

namespace mezzo {
namespace {

// Hooks on a weight are the user's own code.
bool is_in_formula() {
  if (in_users_function()) return true;
  return in_backward() && dynamic_cast<const torch::autograd::AccumulateGrad*>(
                              torch::autograd::get_current_node().get()) == nullptr;
}

// Outside a pass, a parametrized weight is computed from the masters, in an fp32 region.
bool is_pass(const Region* region) {
  return region != nullptr &&
         (!region->binds_models || region->scope.find("parametrizations") == std::string::npos);
}

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, c10::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

// A tensor that an op writes to, and what the op gets in its place.
struct StandIn {
  at::Tensor original;
  at::Tensor wide;
};

void write_back(const StandIn& written, Edit edit) {
  const auto& [original, wide] = written;
  if (original.sizes() != wide.sizes()) original.resize_(wide.sizes());
  if (edit == Edit::arithmetic || has_master(original)) {
    write_master(wide, original);
    return;
  }
  const Bookkeeping guard(original.is_inference());
  original.copy_(wide);
}

void run_in_fp32(Edit edit, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 c10::Stack& stack) {
  std::vector<StandIn> stand_ins;
  at::native::ResultTypeState types;
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      types = at::native::update_result_type_state(tensor, types);
      at::Tensor wide = read_master(tensor);
      if (is_written(op.schema().arguments()[i]) && !wide.is_same(tensor)) {
        stand_ins.push_back({.original = tensor, .wide = wide});
      }
      return wide;
    });
  }
  const std::optional<int> chosen = op.schema().argumentIndexWithName("dtype");
  const bool keeps_type = op.schema().is_mutable() || (chosen && !arguments[*chosen].isNone());
  op.redispatchBoxed(keys, &stack);
  for (const StandIn& written : stand_ins) write_back(written, edit);
  const at::ScalarType type = at::native::result_type(types);
  for (c10::IValue& result : std::span(stack).last(op.schema().returns().size())) {
    map_tensors(result, [&](const at::Tensor& tensor) {
      for (const auto& [original, wide] : stand_ins) {
        if (wide.is_same(tensor)) return original;
      }
      return !keeps_type && is_16_bit(type) ? with_master(tensor, type) : tensor;
    });
  }
}

// `copy.deepcopy` copies a tensor's memory as bytes.
at::Tensor viewed_as(const at::Tensor& bytes, at::ScalarType type) {
  const Bookkeeping guard;
  return at::empty({0}, bytes.options().dtype(type)).set_(bytes.storage());
}

bool is_whole_memory(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kByte && tensor.has_storage() && tensor.is_contiguous() &&
         tensor.nbytes() == tensor.storage().nbytes() && tensor.nbytes() % 2 == 0;
}

bool copies_memory(const at::Tensor& target, const at::Tensor& source) {
  return is_whole_memory(source) && is_whole_memory(target) && source.numel() == target.numel() &&
         source.device() == target.device();
}

void run_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
  const at::Tensor target = arguments_of(op, stack)[0].toTensor();
  const at::Tensor source = arguments_of(op, stack)[1].toTensor();
  const at::ScalarType type = copies_memory(target, source) ? type_with_masters(source.storage())
                                                            : at::ScalarType::Undefined;
  if (is_16_bit(type)) {
    copy_with_master(viewed_as(target, type), viewed_as(source, type));
  } else if (target.scalar_type() == at::kByte || target.is_meta() || source.is_meta()) {
    op.redispatchBoxed(keys, &stack);
    return;
  } else if (!target.is_same(source)) {
    copy_with_master(target, source, arguments_of(op, stack)[2].toBool());
  }
  torch::jit::drop(stack, op.schema().arguments().size() - 1);
}

void run_like(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
  op.redispatchBoxed(keys, &stack);
  if (can_have_master(stack.back().toTensor())) give_master(stack.back().toTensor());
}

}  // namespace

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void Operands::add(const at::Tensor& tensor, bool written) {
  if (written) doubt_scale_of(tensor);
  if (tensor.is_nested() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
  const bool is_memory = !written && may_have_master(tensor) && is_whole_memory(tensor) &&
                         is_16_bit(type_with_masters(tensor.storage()));
  largest_ = std::max(largest_, tensor.numel());
  has_fp32_ |= tensor.scalar_type() == at::kFloat;
  requires_grad_ |= tensor.requires_grad();
  if (!is_memory && !has_master(tensor)) {
    has_plain_ |= tensor.dim() > 0 && tensor.scalar_type() != at::kBool;
    has_plain_16_bits_ |= is_16_bit(tensor.scalar_type());
    return;
  }
  // A weight that was expanded to a batch is no larger for it.
  const Extent extent = extent_of(tensor);
  const std::int64_t size = std::min(tensor.numel(), extent.end - extent.begin);
  if (written && size < tensor.numel()) return;
  largest_with_master_ = std::max(largest_with_master_, size);
  has_derived_ |= !is_claimed(tensor);
  writes_master_ |= written;
  (written ? writes_storage_ : reads_storage_) |= master_storage(tensor).defined();
}

bool may_read_masters(Edit edit, bool requires_grad) {
  if (edit == Edit::product || InAverage::active()) return true;
  const Region* region = current_region();
  // A reentrant checkpoint records only when it runs again, and has to compute the same then.
  const bool will_record = region != nullptr && region->called_by_function;
  const bool records = requires_grad && (at::GradMode::is_enabled() || will_record);
  const bool is_models_own = is_pass(region) && (records || region->infers);
  return !is_models_own && !is_in_formula();
}

bool Operands::amount_to(Edit edit) const {
  if (largest_with_master_ == 0 || WithoutMasters::active()) return false;
  if (edit == Edit::overwrite) return writes_storage_;
  if (edit == Edit::product) return has_fp32_;
  if (writes_master_) return true;
  if (!may_read_masters(edit, requires_grad_)) return false;
  const Region* region = current_region();
  const bool in_pass = is_pass(region);
  const bool has_its_size = largest_with_master_ == largest_;
  switch (edit) {
    case Edit::write:
      return has_fp32_ && region == nullptr;
    case Edit::join:
      return region == nullptr && !has_plain_16_bits_;
    case Edit::look_up:
      return reads_storage_ && (!in_pass || UsersCopy::active());
    case Edit::arithmetic:
      return has_its_size && (!in_pass || has_derived_ || !has_plain_ || InAverage::active());
    case Edit::copy:
    case Edit::like:
      return has_its_size && (!in_pass || UsersCopy::active());
    default:
      return true;
  }
}

void run_edit(Edit edit, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              c10::Stack& stack) {
  // The CPU's kernel calls the single op for each tensor, on whichever device that is.
  if (edit == Edit::each) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return;
  }
  const WithoutMasters without_masters;
  if (edit == Edit::copy) {
    run_copy(op, keys, stack);
    return;
  }
  if (edit == Edit::like) {
    run_like(op, keys, stack);
    return;
  }
  run_in_fp32(edit, op, keys, stack);
}

}  // namespace mezzo
