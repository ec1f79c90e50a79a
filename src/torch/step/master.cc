#include "torch/step/master.h"

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "core/formats.h"
#include "torch/tensors.h"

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
  const Dtype dtype = find_dtype(weight.scalar_type()).value_or(Dtype::fp32);
  return traits_of(dtype).master == MasterKind::fp32_copy;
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
  weight.copy_(at::where(values.isnan(), values, rounded.view(at::kFloat)));
  storage.copy_(bits.sub(rounded));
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
  const Bookkeeping guard(target.is_inference());
  if (!fits_jobs(target)) {
    target.copy_(dithered(values, dtype_of(target), noise_key));
    return;
  }
  queue_write(laid_out_like(values, target, at::kFloat), {.visible = mutable_span(target)},
              noise_key, copies);
}

bool Master::wants_storage() const {
  return exact_ && is_16_bit(weight_.scalar_type()) && !weight_.is_meta();
}

at::ScalarType Master::storage_type() const {
  return has_fp32_copy(weight_) ? at::kFloat : at::kShort;
}

at::Tensor Master::storage() const {
  const bool valid = wants_storage() && storage_.defined() && storage_.sizes() == weight_.sizes() &&
                     storage_.scalar_type() == storage_type();
  return valid ? storage_ : at::Tensor();
}

// Zeros stand for "the weight itself" in both formats.
void Master::make_storage() {
  const at::Tensor old = storage();
  if (old.defined()) {
    storage_ = laid_out_like(old, weight_, storage_type());
  } else {
    storage_ = wants_storage() ? at::zeros_like(weight_, storage_type()) : at::Tensor();
  }
}

kernels::Weights Master::for_kernels() {
  make_storage();
  awaits_weights_ = false;
  return {.visible = mutable_span(weight_),
          .master = storage_.defined() ? storage_.mutable_data_ptr() : nullptr};
}

void Master::follow_weight() {
  if (!storage_.defined() || storage_.device() == weight_.device()) return;
  const Bookkeeping guard(weight_.is_inference());
  storage_ = weight_.is_meta() ? at::Tensor() : storage_.to(weight_.device());
}

at::Tensor Master::read(at::Tensor destination, MasterCopies& copies) const {
  const Bookkeeping guard(weight_.is_inference());
  if (!is_16_bit(weight_.scalar_type())) return weight_.detach();
  const at::Tensor extra =
      storage().defined() ? laid_out_like(storage_, weight_, storage_type()) : at::Tensor();
  if (!fits_jobs(weight_)) {
    const at::Tensor values =
        extra.defined() ? join(weight_.detach(), extra) : widen(weight_.detach());
    return destination.defined() ? destination.copy_(values) : values;
  }
  if (!destination.defined()) destination = at::empty_like(weight_, at::kFloat);
  const kernels::Span visible = {.data = weight_.data_ptr(),
                                 .size = static_cast<size_t>(weight_.numel()),
                                 .dtype = dtype_of(weight_)};
  copies.add(
      weight_.device(),
      {.weights = {.visible = visible, .master = extra.defined() ? extra.data_ptr() : nullptr},
       .values = static_cast<float*>(mutable_span(destination).data)},
      {extra, destination});
  return destination;
}

at::Tensor Master::value() const {
  MasterCopies copies;
  at::Tensor values = read({}, copies);
  copies.run();
  return values;
}

at::Tensor Master::shared_value(MasterCopies& copies) {
  if (!wants_storage() || !has_fp32_copy(weight_)) return read({}, copies);
  const Bookkeeping guard(weight_.is_inference());
  make_storage();
  return read(storage_, copies);
}

void Master::write(const at::Tensor& values, MasterCopies& copies) {
  const at::Tensor wide = laid_out_like(values.detach(), weight_, at::kFloat);
  if (fits_jobs(weight_)) {
    queue_write(wide, for_kernels(), 0, copies);
    return;
  }
  make_storage();
  awaits_weights_ = false;
  split(wide, weight_, storage_);
}

void Master::update(const at::Tensor& values, std::uint32_t noise_key, MasterCopies& copies) {
  const Bookkeeping guard(weight_.is_inference());
  wants_storage() ? write(values, copies) : round_at_random(values, weight_, noise_key, copies);
}

void Master::load(const at::Tensor& values) {
  const Bookkeeping guard(weight_.is_inference());
  const bool trained = weight_.requires_grad() || storage().defined();
  if (wants_storage() && trained && values.scalar_type() != weight_.scalar_type()) {
    MasterCopies copies;
    write(values, copies);
    copies.run();
    return;
  }
  if (storage().defined() && !awaits_weights_) {
    make_storage();
    // Not in place: a state dict of the optimizer may share this memory.
    storage_ = storage_.masked_fill(weight_.ne(values.to(weight_.device())), 0);
  }
  awaits_weights_ = false;
  weight_.copy_(values);
}

void Master::restore_storage(const at::Tensor& storage) {
  const Bookkeeping guard(weight_.is_inference());
  if (!wants_storage() || storage.scalar_type() != storage_type()) return;
  storage_ = at::empty_like(weight_, storage_type()).copy_(storage);
  awaits_weights_ = true;
}

void Master::convert(at::ScalarType type) {
  if (weight_.scalar_type() == type) return;
  const Bookkeeping guard(weight_.is_inference());
  const at::Tensor values = weight_.is_meta() ? at::Tensor() : value();
  const at::Tensor gradient = std::exchange(weight_.mutable_grad(), {});
  weight_.set_data(at::empty_like(weight_, type));
  storage_.reset();
  if (gradient.defined()) weight_.mutable_grad() = gradient.to(weight_.grad_dtype().value_or(type));
  if (values.defined()) load(values);
}

}  // namespace mezzo
