#include "torch/step/retyping.h"

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <ranges>
#include <tuple>

#include "torch/allocator.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

at::Tensor converted(Master& master, at::ScalarType type, bool exactly) {
  const at::Tensor& weight = master.weight();
  if (weight.is_meta()) return at::empty_like(weight, type);
  return exactly && is_16_bit(type) ? with_master(master.value(), type) : master.value().to(type);
}

bool keeps_master(Master& master) { return master.exact() && master.weight().requires_grad(); }

// Needs no memory.
void put_in(Parameter& parameter, const at::Tensor& data, const at::Tensor& gradient,
            std::optional<at::ScalarType> gradient_type) {
  const at::Tensor& weight = parameter.weight();
  weight.mutable_grad().reset();
  weight.set_data(data);
  if (weight.grad_dtype() != gradient_type) weight.set_grad_dtype(gradient_type);
  if (auto* meta = torch::autograd::impl::get_autograd_meta(weight);
      meta != nullptr && gradient_type == data.scalar_type()) {
    meta->grad_dtype_.reset();  // So that it follows the weight's type, as it does by default.
  }
  weight.mutable_grad() = gradient;
  parameter.follow_weight();
}

// A master's 16-bit half is rounded with ties away from zero, and a weight alone with ties to even.
void round_off_master(Master& master) {
  const OnWeight guard(master.weight());
  try {
    master.weight().copy_(master.value());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): either rounding will do.
  }
  drop_master_storage(master.weight());
}

}  // namespace

void Retyping::replace(const std::shared_ptr<Parameter>& parameter, const at::Tensor& data,
                       std::optional<at::ScalarType> gradient_type) {
  const at::Tensor& weight = parameter->weight();
  const at::ScalarType type = weight.scalar_type();
  if (!gradient_type) {
    gradient_type = weight.grad_dtype() == type ? data.scalar_type() : weight.grad_dtype();
  }
  at::Tensor gradient = weight.grad();
  if (gradient.defined()) gradient = gradient.to(gradient_type.value_or(data.scalar_type()));
  const bool is_exact = data.scalar_type() == at::kFloat || master_storage(data).defined();
  const bool can_go = is_exact && !weight.is_meta() && weight.storage().use_count() == 1;
  changes_.push_back({.parameter = parameter,
                      .type = type,
                      .data = can_go ? at::Tensor() : weight.variable_data(),
                      .gradient = weight.grad(),
                      .gradient_type = weight.grad_dtype()});
  put_in(*parameter, data, gradient, gradient_type);
}

void Retyping::convert(const std::shared_ptr<Parameter>& parameter, at::ScalarType type,
                       std::optional<at::ScalarType> gradient_type) {
  Master& master = parameter->master();
  const at::Tensor& weight = parameter->weight();
  const OnWeight guard(weight);
  if (weight.scalar_type() != type) {
    const bool exactly = weight.scalar_type() == at::kFloat || keeps_master(master);
    replace(parameter, converted(master, type, exactly), gradient_type);
  } else if (gradient_type && weight.grad_dtype() != gradient_type) {
    replace(parameter, weight.variable_data(), gradient_type);
  }
}

void Retyping::widen_together(const Parameters& parameters) {
  Extent all = extent_of(parameters[0]->weight());
  for (const auto& parameter : parameters) {
    all = {.begin = std::min(all.begin, extent_of(parameter->weight()).begin),
           .end = std::max(all.end, extent_of(parameter->weight()).end)};
  }
  const OnWeight guard(parameters[0]->weight());
  const at::Tensor block = read_master(
      parameters[0]->weight().variable_data().as_strided({all.end - all.begin}, {1}, all.begin));
  for (const auto& parameter : parameters) {
    const at::Tensor& weight = parameter->weight();
    const std::int64_t offset = weight.storage_offset() - all.begin;
    replace(parameter, block.as_strided(weight.sizes(), weight.strides(), offset), at::kFloat);
  }
}

void Retyping::release(const std::shared_ptr<Parameter>& parameter, const at::Tensor& gradient) {
  released_.push_back(parameter);
  if (!gradient.defined()) return;
  const OnWeight guard(parameter->weight());
  replace(parameter, parameter->weight().variable_data(), gradient.scalar_type());
  parameter->weight().mutable_grad() = gradient;
}

void Retyping::commit() {
  committed_ = true;
  for (const auto& parameter : std::exchange(released_, {})) parameter->unwatch();
  bool has_freed = false;
  for (const Change& change : std::exchange(changes_, {})) {
    Master& master = change.parameter->master();
    if (change.type != at::kFloat || keeps_master(master) || !master.storage().defined()) continue;
    round_off_master(master);
    has_freed = true;
  }
  sweep_masters();
  if (has_freed) allocator::release();
  allocator::trim_heap();
}

void Retyping::undo() {
  for (; !changes_.empty(); changes_.pop_back()) {
    const auto& [parameter, type, data, gradient, gradient_type] = changes_.back();
    const OnWeight guard(parameter->weight());
    try {
      put_in(*parameter, data.defined() ? data : converted(parameter->master(), type, true),
             gradient, gradient_type);
    } catch (const std::exception&) {
      parameter->master().leave_to_memory();
    }
  }
  sweep_masters();
}

std::vector<Parameters> groups_sharing_memory(const Parameters& parameters) {
  struct Place {
    const void* memory;
    Extent bytes;
    const std::shared_ptr<Parameter>* parameter;
  };
  std::vector<Place> places;
  for (const auto& parameter : parameters) {
    const at::Tensor& weight = parameter->weight();
    if (!weight.has_storage() || weight.storage().use_count() == 1 || !weight.is_floating_point() ||
        !is_plain(weight) || weight.numel() == 0) {
      continue;
    }
    const auto [begin, end] = extent_of(weight);
    places.push_back(
        {.memory = weight.storage().unsafeGetStorageImpl(),
         .bytes = {.begin = begin * weight.element_size(), .end = end * weight.element_size()},
         .parameter = &parameter});
  }
  std::ranges::sort(places, {}, [](const Place& p) { return std::pair(p.memory, p.bytes.begin); });
  std::vector<Parameters> groups;
  for (auto first = places.begin(); first != places.end();) {
    auto next = first + 1;
    for (std::int64_t end = first->bytes.end;
         next != places.end() && next->memory == first->memory && next->bytes.begin < end; ++next) {
      end = std::max(end, next->bytes.end);
    }
    Parameters group;
    for (const Place& place : std::span(first, next - first > 1 ? next : first)) {
      if (std::ranges::count(group, *place.parameter) == 0) group.push_back(*place.parameter);
    }
    if (group.size() > 1) groups.push_back(std::move(group));
    first = next;
  }
  return groups;
}

}  // namespace mezzo
