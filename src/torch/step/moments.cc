#include "torch/step/moments.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <vector>

#include "kernels/step/codes.h"
#include "mezzo/error.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

std::int64_t count_scales(const at::Tensor& values) {
  return static_cast<std::int64_t>(kernels::divide_up(values.numel(), kernels::kCodesPerScale));
}

kernels::Codes codes_of(const StoredMoment& stored) {
  return {.bytes = stored.values.mutable_data_ptr<std::uint8_t>(),
          .scales = stored.scales.mutable_data_ptr<float>()};
}

// Outside a step this is rare, so the CPU does it for every device.
StoredMoment encoded(const kernels::Moment& moment, const at::Tensor& values) {
  const at::Tensor on_host =
      (values.is_non_overlapping_and_dense() ? values : values.clone()).cpu();
  const StoredMoment stored = {.values = at::empty_like(on_host, at::kByte),
                               .scales = at::empty(count_scales(values), on_host.options())};
  kernels::encode(on_host.const_data_ptr<float>(), codes_of(stored), values.numel(),
                  moment.is_square, torch_threads());
  return {.values = stored.values.to(values.device()), .scales = stored.scales.to(values.device())};
}

StoredMoment initial(const kernels::Moment& moment, const at::Tensor& weight, StateDtype type) {
  if (type != StateDtype::int8) {
    const at::ScalarType plain = type == StateDtype::bf16 ? at::kBFloat16 : at::kFloat;
    return {.values = at::full_like(weight, moment.initial_value, plain)};
  }
  if (moment.initial_value != 0) {
    return encoded(moment, at::full_like(weight, moment.initial_value, at::kFloat));
  }
  return {.values = at::zeros_like(weight, at::kByte),
          .scales = at::zeros(count_scales(weight), weight.options().dtype(at::kFloat))};
}

}  // namespace

const kernels::Moment* find_moment(std::string_view name) {
  static const std::vector<kernels::Moment> all = [] {
    std::vector<kernels::Moment> found;
    kernels::for_each_rule([&](const auto& rule) {
      std::ranges::copy_if(rule.moments(), std::back_inserter(found), &kernels::Moment::name);
    });
    return found;
  }();
  const auto found = std::ranges::find(all, name, &kernels::Moment::name);
  return found == all.end() ? nullptr : &*found;
}

void require_intact_codes(std::string_view name, const StoredMoment& stored) {
  const auto& [codes, scales] = stored;
  if (find_moment(name) != nullptr && codes.defined() && scales.defined() &&
      codes.scalar_type() == at::kByte && scales.scalar_type() == at::kFloat &&
      codes.is_non_overlapping_and_dense() && scales.is_contiguous() &&
      scales.numel() == count_scales(codes)) {
    return;
  }
  throw InputError(c10::str(
      "the 8-bit state \"", name,
      "\" of the optimizer is damaged: it needs uint8 codes, and an fp32 scale for each ",
      kernels::kCodesPerScale,
      " of them. A plain optimizer does that when it loads a checkpoint, so load it after the "
      "optimizer has been initialized"));
}

at::Tensor decoded(std::string_view name, const StoredMoment& stored) {
  require_intact_codes(name, stored);
  const Bookkeeping guard;
  const StoredMoment on_host = {.values = stored.values.cpu(), .scales = stored.scales.cpu()};
  const at::Tensor values = at::empty_like(on_host.values, at::kFloat);
  kernels::decode(codes_of(on_host), values.mutable_data_ptr<float>(), values.numel(),
                  find_moment(name)->is_square, torch_threads());
  return values.to(stored.values.device());
}

StoredMoment stored_like(const kernels::Moment& moment, const StoredMoment& stored,
                         const at::Tensor& weight, StateDtype type) {
  const at::NoGradGuard no_grad;
  if (!stored.values.defined()) return initial(moment, weight, type);
  const bool has_codes = stored.scales.defined();
  if (has_codes && type == StateDtype::int8 && same_layout(stored.values, weight)) {
    require_intact_codes(moment.name, stored);
    return {.values = stored.values, .scales = stored.scales.to(weight.device())};
  }
  const at::Tensor values =
      laid_out_like(has_codes ? decoded(moment.name, stored) : stored.values, weight,
                    type == StateDtype::bf16 ? at::kBFloat16 : at::kFloat);
  return type == StateDtype::int8 ? encoded(moment, values) : StoredMoment{.values = values};
}

}  // namespace mezzo
