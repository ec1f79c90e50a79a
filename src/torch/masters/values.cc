#include "torch/masters/values.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>

#include "core/formats.h"
#include "torch/masters/storage.h"

namespace mezzo {
namespace {

void queue_write(const at::Tensor& values, const kernels::Weights& weights, std::uint32_t noise_key,
                 MasterCopies& copies) {
  copies.add(values.device(),
             {.weights = weights,
              .values = values.data_ptr<float>(),
              .direction = kernels::MasterCopy::write,
              .noise_key = noise_key},
             {values});
}

bool has_fp32_copy(const at::Tensor& weight) {
  return master_storage_type(weight.scalar_type()) == at::kFloat;
}

// What follows repeats kernels/step/weights-inl.h in ATen's ops, for tensors that no kernel reads.

at::Tensor join(const at::Tensor& weight, const at::Tensor& storage) {
  const at::Tensor visible = weight.to(at::kFloat);
  if (has_fp32_copy(weight)) {
    return at::where(storage.to(weight.scalar_type()).eq(weight), storage, visible);
  }
  const at::Tensor remainder = storage.to(at::kInt);
  const at::Tensor magnitude = visible.abs().view(at::kInt).add(remainder);
  const at::Tensor valid = magnitude.ge(0).logical_and(magnitude.le(0x7F80'0000));
  return visible.view(at::kInt).add(remainder.mul(valid)).view(at::kFloat);
}

void split(const at::Tensor& values, const at::Tensor& weight, const at::Tensor& storage) {
  if (has_fp32_copy(weight)) {
    weight.copy_(values);
    storage.copy_(values);
    return;
  }
  const at::Tensor bits = values.view(at::kInt);
  const at::Tensor rounded = bits.add(0x8000).bitwise_and(-0x1'0000);
  const at::Tensor remainder = bits.sub(rounded);
  weight.copy_(at::where(values.isnan(), values, rounded.view(at::kFloat)));
  storage.copy_(remainder);
}

at::Tensor dithered(const at::Tensor& values, Dtype dtype, std::uint32_t noise_key) {
  at::Generator generator = at::globalContext().defaultGenerator(values.device()).clone();
  generator.set_current_seed(noise_key);
  // 13 bits of noise keep the sum below exact.
  const at::Tensor noise = at::empty_like(values).random_(0, 1 << 13, generator).mul_(0x1p-13);
  const at::Tensor spacing = values.view(at::kInt)
                                 .bitwise_and(0x7F80'0000)
                                 .view(at::kFloat)
                                 .clamp(smallest_normal(dtype), 0x1p127)
                                 .mul(2 * unit_roundoff(dtype));
  return values.abs().div(spacing).add(noise).floor().mul(spacing).copysign(values);
}

}  // namespace

void round_at_random(const at::Tensor& values, const at::Tensor& target, std::uint32_t noise_key,
                     MasterCopies& copies) {
  const OnWeight guard(target);
  if (!fits_jobs(target)) {
    target.copy_(dithered(values, dtype_of(target), noise_key));
    return;
  }
  queue_write(laid_out_like(values, target, at::kFloat), {.visible = mutable_span(target)},
              noise_key, copies);
}

at::Tensor read_master(const at::Tensor& tensor, at::Tensor destination, MasterCopies& copies) {
  const OnWeight guard(tensor);
  const at::Tensor storage = master_storage(tensor);
  if (!fits_jobs(tensor)) {
    const at::Tensor values =
        storage.defined() ? join(tensor.detach(), storage) : widen(tensor.detach());
    return destination.defined() ? destination.copy_(values) : values;
  }
  if (!destination.defined()) destination = at::empty_like(tensor, at::kFloat);
  const kernels::Span visible = {.data = tensor.data_ptr(),
                                 .size = static_cast<size_t>(tensor.numel()),
                                 .dtype = dtype_of(tensor)};
  copies.add(
      tensor.device(),
      {.weights = {.visible = visible, .master = storage.defined() ? storage.data_ptr() : nullptr},
       .values = static_cast<float*>(mutable_span(destination).data)},
      {storage, destination});
  return destination;
}

at::Tensor read_master(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_16_bit(tensor.scalar_type())) return tensor;
  MasterCopies copies;
  at::Tensor values = read_master(tensor, {}, copies);
  copies.run();
  return values;
}

void write_master(const at::Tensor& values, const at::Tensor& tensor, MasterCopies& copies) {
  const OnWeight guard(tensor);
  if (!can_have_master(tensor)) {
    tensor.copy_(values);
    return;
  }
  const at::Tensor wide = laid_out_like(values.detach(), tensor, at::kFloat);
  const at::Tensor storage = make_master_storage(tensor);
  set_awaits_weights(tensor, false);
  if (fits_jobs(tensor)) {
    queue_write(wide, {.visible = mutable_span(tensor), .master = storage.data_ptr()}, 0, copies);
  } else {
    split(wide, tensor, storage);
  }
}

void write_master(const at::Tensor& values, const at::Tensor& tensor) {
  MasterCopies copies;
  write_master(values, tensor, copies);
  copies.run();
}

at::Tensor with_master(const at::Tensor& values, at::ScalarType type) {
  at::Tensor narrow = at::empty_like(values, type);
  write_master(values, narrow);
  return narrow;
}

void copy_with_master(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const OnWeight guard(target);
  if (source.scalar_type() != target.scalar_type()) {
    if (target.scalar_type() != at::kFloat || !has_master(source) || !is_plain(target) ||
        !same_layout(target, source)) {
      write_master(read_master(source), target);
      return;
    }
    MasterCopies copies;
    read_master(source, target, copies);
    copies.run();
    return;
  }
  const at::Tensor from = master_storage(source);
  const bool awaited = set_awaits_weights(target, false);
  if (from.defined() && can_have_master(target)) {
    const at::Tensor to = make_master_storage(target);
    target.copy_(source);
    to.copy_(from);
    return;
  }
  // torch.distributed.checkpoint loads into a state dict in place, the storage too, in any order.
  if (!awaited) unshare_master_storage(target);
  const at::Tensor to = awaited ? at::Tensor() : master_storage(target);
  const at::Tensor changes = to.defined() ? target.ne(source.to(target.device())) : at::Tensor();
  target.copy_(source, non_blocking);
  if (to.defined()) to.masked_fill_(changes, 0);
  if (can_have_master(target)) give_master(target);
}

}  // namespace mezzo
