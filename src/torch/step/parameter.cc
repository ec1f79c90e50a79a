#include "torch/step/parameter.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>

#include "core/formats.h"
#include "kernels/step/gradients.h"
#include "mezzo/error.h"
#include "torch/step/scaled_gradients.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

void multiply_gradients(const std::vector<at::Tensor>& tensors, double factor) {
  const at::NoGradGuard no_grad;
  const NoAutocast no_autocast;
  Unscalings queue;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.grad().defined()) continue;
    multiply_in_place({.values = tensor.grad(), .multiplier = factor}, queue);
  }
  queue.run();
}

}  // namespace

struct Parameter::Queues {
  // Calls `prepare` with each parameter and the queues, and returns the results once these have
  // run.
  template <class Prepare>
  static std::vector<at::Tensor> map(const Parameters& parameters, const Prepare& prepare) {
    const at::NoGradGuard no_grad;
    const NoAutocast no_autocast;
    const WithoutMasters without_masters;
    Queues queues;
    std::vector<at::Tensor> tensors;
    tensors.reserve(parameters.size());
    try {
      for (const auto& parameter : parameters) tensors.push_back(prepare(*parameter, queues));
    } catch (...) {
      queues.run();  // Those that had enough memory count as unscaled already.
      throw;
    }
    queues.run();
    return tensors;
  }

  void run() {
    masters.run();
    gradients.run();
  }

  MasterCopies masters;
  Unscalings gradients;
};

void Parameter::Seen::remember(const at::Tensor& tensor) {
  tensor_ = decltype(tensor_)(tensor.getIntrusivePtr());
  version_ = tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

bool Parameter::Seen::is(const at::Tensor& tensor) const {
  return tensor.defined() && tensor_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
}

bool Parameter::Seen::is_unchanged(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  return is(tensor) && (tensor.is_inference() || tensor._version() == version_);
}

Parameter::Parameter(at::Tensor weight, bool exact) : master_(std::move(weight), exact) {}

Parameter::~Parameter() = default;

double Parameter::scale_of_pass() const {
  const double expected = expected_scale_;
  return expected == 0 ? 1 : expected;
}

void Parameter::prepare_sum(at::ScalarType type) {
  if (!weight().grad().defined() && published() && master_param_.grad().defined()) {
    weight().mutable_grad() = at::zeros_like(weight(), type);
    source_.remember(weight().grad());
  }
  const at::Tensor& sum = weight().grad();
  // A gradient that was zeroed in place is as good as none.
  const bool suspect = overflowed_ || (unscaled_ && expected_scale_ != 0);
  if (!sum.defined() || (suspect && !sum.is_sparse() && !sum.any().item<bool>())) {
    settle();
  } else {
    if (!pending_ && !settled_.is(sum)) scale_ = cleared_scale_;
    if (published() || scale_ != scale_of_pass()) keep_rescaling_out_of_graphs();
    rescale(scale_of_pass());
  }
  scale_ = scale_of_pass();
}

// Each replay would repeat it. A gradient that a step has used is zeroed before the first replay.
void Parameter::keep_rescaling_out_of_graphs() {
  if (!is_plain(weight()) || !is_capturing(weight().device())) return;
  if (pending_) {
    throw TrainingError(
        "a CUDA graph cannot add to gradients that have been unscaled; take the step, or set the "
        "gradients to None, before the capture");
  }
  scale_ = scale_of_pass();
}

void Parameter::note_arrival() {
  scale_ = scale_of_pass();
  pending_ = true;
  unscaled_ |= expected_scale_ == 0;
  ++arrivals_;
}

at::Tensor Parameter::receive(const at::Tensor& addend) {
  const NoAutocast no_autocast;
  const WithoutMasters without_masters;
  const bool narrows = reduced_ && !addend.is_sparse() &&
                       addend.scalar_type() != weight().scalar_type() &&
                       (!weight().grad().defined() || !weight().grad().is_sparse());
  const at::Tensor part =
      narrows ? laid_out_like(addend, weight(), weight().scalar_type()) : addend;
  prepare_sum(part.scalar_type());
  note_arrival();
  const at::Tensor& sum = weight().grad();
  if (is_plain(addend) && is_capturing(addend.device())) {
    replayed_ = true;
    if (!sum.defined() && carry_.defined()) carry_.zero_();
  }
  const bool needs_carry = sum.defined() && is_16_bit(sum.scalar_type()) &&
                           part.scalar_type() == sum.scalar_type() && !sum.is_sparse() &&
                           !part.is_sparse() && !at::GradMode::is_enabled();
  if (!needs_carry && !narrows) return addend;
  if (needs_carry) {
    add_with_carry(part);
  } else {
    weight().mutable_grad() = sum.defined() ? sum.add(part).to(part.scalar_type()) : part;
  }
  return {};
}

void Parameter::await_reduction() {
  const NoAutocast no_autocast;
  const bool is_new = weight().grad().defined() && !settled_.is_unchanged(weight().grad());
  prepare_sum(weight().scalar_type());
  pending_ |= is_new;
  if (!pending_) settled_.remember(weight().grad());
  awaited_.remember(weight().grad());
}

void Parameter::notice_reduction() {
  if (weight().grad().defined() && !awaited_.is_unchanged(weight().grad())) note_arrival();
}

void Parameter::rescale(double scale) {
  const at::NoGradGuard no_grad;
  const at::Tensor& sum = weight().grad();
  forget_scale_of(sum);
  if (published()) {
    // The user may have clipped the master parameter's gradient, so that is the one that counts.
    master_param_.grad().defined() ? sum.copy_(master_param_.grad().mul(scale)) : sum.zero_();
  } else if (scale != scale_) {
    sum.mul_(scale / scale_);
    drop_carry();
  }
  withdraw();
  scale_ = scale;
}

// On a GPU its memory stays. See Note [Passes in a CUDA graph].
void Parameter::drop_carry() {
  has_carry_ = false;
  if (carry_.defined() && carry_.is_cpu()) carry_.reset();
}

void Parameter::add_with_carry(const at::Tensor& addend) {
  const at::Tensor& sum = weight().grad();
  const bool captured = replayed_ && is_capturing(sum.device());
  if (!carry_.defined() || carry_.sizes() != sum.sizes() || carry_.device() != sum.device()) {
    if (captured) refuse_capture_without_warm_up();
    carry_ = at::empty_like(sum, at::kBFloat16);
    has_carry_ = false;
  }
  const bool has_carry = std::exchange(has_carry_, true) || captured;
  if (fits_jobs(sum) && same_layout(carry_, sum) && is_plain(addend)) {
    const at::Tensor dense = laid_out_like(addend, sum, sum.scalar_type());
    const kernels::Accumulation job = {.sum = mutable_span(sum),
                                       .carry = carry_.mutable_data_ptr(),
                                       .addend = dense.const_data_ptr(),
                                       .has_carry = has_carry};
    run_jobs(sum.device(), std::span(&job, 1));
    return;
  }
  if (!has_carry) carry_.zero_();
  const at::Tensor before = widen(sum);
  const at::Tensor belongs = carry_.abs().le(before.abs().mul(unit_roundoff(dtype_of(sum))));
  const at::Tensor total = before.add(widen(addend).add(at::where(belongs, carry_, 0)));
  sum.copy_(total);
  carry_.copy_(total.sub(sum));
}

void Parameter::adopt_gradient(double scale) {
  const at::Tensor& sum = weight().grad();
  const bool replaced = sum.defined() && !settled_.is_unchanged(sum);
  if (pending_ || !(replaced || (published() && master_param_.grad().defined()))) return;
  if (replaced) scale_ = scale == 1 ? cleared_scale_ : scale;
  pending_ = true;
  ++arrivals_;
}

bool Parameter::gradient_was_seen() const {
  const at::Tensor& sum = weight().grad();
  return sum.defined() && sum.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

bool Parameter::note_clearing() {
  if (pending_scale() == 1 || published() || !gradient_was_seen()) return false;
  cleared_scale_ = scale_;
  return true;
}

double Parameter::scale_put_back() const {
  const at::Tensor& sum = weight().grad();
  return !pending_ && sum.defined() && !settled_.is_unchanged(sum) ? cleared_scale_ : 1;
}

bool Parameter::published() const {
  const bool has_own = handed_out_ || (master_param_.defined() && master_param_.grad().defined());
  return has_own && source_.is_unchanged(weight().grad());
}

void Parameter::withdraw() {
  handed_out_ = false;
  source_.remember(weight().grad());
  if (master_param_.defined()) master_param_.mutable_grad().reset();
}

Gradient Parameter::gradient() const {
  if (published()) return {.values = master_param_.grad()};
  return {.values = weight().grad(), .multiplier = 1 / scale_};
}

void Parameter::fill_master_param(const at::Tensor& values, Queues& queues) {
  if (!master_param_.defined() || master_param_.device() != values.device()) {
    not_a_number_ = values.new_full({}, NAN);
    master_param_ = values.detach();
  } else {
    master_param_.set_data(values);
  }
  master_param_.set_requires_grad(weight().requires_grad());
  if (published()) return;
  const at::Tensor& sum = weight().grad();
  master_param_.mutable_grad() =
      sum.defined() ? multiplied_in_fp32(gradient(), queues.gradients) : sum;
  source_.remember(sum);
  handed_out_ = true;
}

at::Tensor Parameter::unscale(Queues& queues) {
  forget_clearing();
  // fp16 cannot hold a true gradient: that is why it was scaled.
  if (weight().scalar_type() == at::kHalf) {
    fill_master_param(master_.shared_value(queues.masters), queues);
    return master_param_;
  }
  if (!weight().grad().defined()) return weight();
  if (!published() && scale_ != 1) {
    multiply_in_place(gradient(), queues.gradients);
    drop_carry();
    scale_ = 1;
  }
  rescale(1);
  return weight();
}

std::vector<at::Tensor> Parameter::unscale(const Parameters& parameters) {
  return Queues::map(parameters, [](Parameter& p, Queues& queues) { return p.unscale(queues); });
}

void Parameter::clip(const Parameters& parameters, double factor) {
  Parameters others;
  for (const auto& p : parameters) {
    if (!p->gradient().values.defined()) continue;
    // A CUDA graph's next replay would write a gradient that lacks the new scale.
    if (p->weight().scalar_type() == at::kHalf && factor > 0 && !p->published() && !p->replayed_) {
      p->scale_ /= factor;
    } else {
      others.push_back(p);
    }
  }
  multiply_gradients(unscale(others), factor);
}

std::vector<at::Tensor> Parameter::expose_master_params(const Parameters& parameters, double clip) {
  std::vector<at::Tensor> exposed = Queues::map(parameters, [](Parameter& p, Queues& queues) {
    p.discard_master_param();
    if (!p.weight().requires_grad() && !p.weight().grad().defined()) return p.weight();
    if (!is_16_bit(p.weight().scalar_type())) return p.unscale(queues);
    // A copy, so that a step which fails halfway leaves the master whole.
    p.fill_master_param(p.master_.value(queues.masters), queues);
    p.exposed_ = true;
    return p.master_param_;
  });
  if (clip != 1) multiply_gradients(exposed, clip);
  return exposed;
}

void Parameter::copy_back_master_param(std::uint32_t noise_key, MasterCopies& copies) {
  if (std::exchange(exposed_, false)) master_.update(master_param_, noise_key, copies);
}

void Parameter::follow_weight() {
  master_.follow_weight();
  const auto stayed = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.device() != weight().device();
  };
  if (stayed(carry_)) carry_ = has_carry_ ? carry_.to(weight().device()) : at::Tensor();
  if (!stayed(master_param_)) return;
  if (published() && weight().grad().defined()) rescale(scale_);
  withdraw();
  master_param_.reset();
  not_a_number_.reset();
}

void Parameter::settle() {
  if (exposed_) return;  // An optimizer's own step has cleared the gradients of its stand-ins.
  replayed_ = replayed_ && weight().grad().defined();
  pending_ = replayed_;
  unscaled_ = overflowed_ = false;
  settled_.remember(weight().grad());
  withdraw();
  drop_carry();
  if (!master_param_.defined() || !weight().has_storage()) return;
  const at::Tensor storage = master_.storage();
  if (storage.defined() && storage.scalar_type() == at::kFloat) {
    if (!master_param_.is_alias_of(storage)) master_param_.set_data(storage);
  } else {
    // Gives up its memory, but keeps its shape for a gradient that is set by hand.
    master_param_.set_data(not_a_number_.expand(weight().sizes()));
  }
}

void use_fp32_gradients(const at::Tensor& weight) {
  if (!is_16_bit(weight.scalar_type()) || weight.grad_dtype() == at::kFloat) return;
  const at::Tensor gradient = widen(weight.grad());
  weight.mutable_grad().reset();
  weight.set_grad_dtype(at::kFloat);
  weight.mutable_grad() = gradient;
}

}  // namespace mezzo
