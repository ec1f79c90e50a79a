#include "torch/cast/casting.h"

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <array>
#include <format>
#include <functional>

#include "core/decision.h"
#include "core/einsum.h"
#include "core/formats.h"
#include "core/op_table.h"
#include "mezzo/error.h"
#include "torch/cast/arguments.h"
#include "torch/cast/averages.h"
#include "torch/cast/chosen_types.h"
#include "torch/cast/hints.h"
#include "torch/cast/low_sums.h"
#include "torch/cast/masks.h"
#include "torch/cast/numbers.h"
#include "torch/cast/observer.h"
#include "torch/cast/softmax.h"
#include "torch/cast/value_facts.h"
#include "torch/masters/storage.h"
#include "torch/masters/values.h"
#include "torch/routes/cells.h"
#include "torch/routes/functions.h"
#include "torch/routes/routes.h"
#include "torch/routes/table.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

std::optional<ArgumentValue> argument_value(const Call& call, std::string_view name) {
  const c10::IValue& value = call.argument(name);
  constexpr std::array kReductions = {"none", "mean", "sum"};
  if (name == "reduction" && value.isInt() && !call.facts().custom &&
      static_cast<size_t>(value.toInt()) < kReductions.size()) {
    return kReductions.at(value.toInt());
  }
  if (value.isString()) return value.toStringRef();
  if (value.isInt() || value.isDouble() || value.isBool()) return value.toScalar().toDouble();
  if (value.isDoubleList()) return value.toDoubleVector();
  if (!value.isIntList()) return std::nullopt;
  const std::vector<int64_t> numbers = value.toIntVector();
  return std::vector<double>(numbers.begin(), numbers.end());
}

// A product that sums over nothing gains no speed from 16 bits, and it is how models multiply
// positions by frequencies: bf16 has only 897 values for the positions below 8,192.
bool is_outer_product(const Call& call) {
  const std::string& name = call.facts().name;
  const std::span<c10::IValue> arguments = call.arguments();
  if (name == "aten::einsum") return sums_nothing(arguments[0].toStringRef());
  if (name != "aten::matmul" && name != "aten::mm" && name != "aten::bmm") return false;
  const at::Tensor& left = arguments[0].toTensor();
  const at::Tensor& right = arguments[1].toTensor();
  return left.dim() >= 2 && !left.is_nested() &&
         TORCH_GUARD_OR_FALSE(left.sym_size(-1).sym_eq(1)) &&
         TORCH_GUARD_OR_TRUE((left.sym_numel() * right.sym_numel()).sym_gt(1));
}

Decision decide(const Call& call, const Region& region, Dtype low) {
  // A backward formula must run in the types of its forward pass.
  if (in_backward()) return {};
  if (low == Dtype::fp32) return {.op_class = OpClass::fp32};
  thread_local std::array<std::vector<std::optional<OpPolicy>>, kDtypes.size()> caches;
  auto& cache = caches[static_cast<size_t>(low)];
  const OpFacts& facts = call.facts();
  if (cache.size() <= facts.index) cache.resize(facts.index + 1);
  std::optional<OpPolicy>& known = cache[facts.index];
  if (!known || known->policy().changes() != region.policy.changes()) {
    known.emplace(region.policy, facts.name, low);
  }
  return known->decide(region.scope,
                       [&](std::string_view name) { return argument_value(call, name); });
}

void report_unknown(const OpFacts& facts, const Region& region) {
  const OnUnknown reaction = on_unknown(region.policy);
  if (reaction == OnUnknown::ignore) return;
  if (reaction == OnUnknown::warn && facts.reported_unknown.exchange(true)) return;
  const std::string cure =
      std::format(R"(put it in one, as in follow = ["{}"], or set unknown = "ignore")", facts.name);
  if (reaction == OnUnknown::error) {
    throw TrainingError(std::format("{} is in no list of the policy; {}", facts.name, cure));
  }
  warn(std::format("{} is in no list of the policy, so mezzo does not cast its inputs; {}",
                   facts.name, cure));
}

[[noreturn]] void refuse(const OpFacts& facts, const Decision& decision, Dtype low) {
  const KnownOp* known = find_op(facts.name);
  const bool has_replacement = known != nullptr && !known->replacement.empty();
  throw TrainingError(std::format(
      "{} is banned in {}: {}. {}un it in an fp32 region or move it to the policy's fp32 list",
      facts.name, name_of(low), decision.reason,
      has_replacement ? std::format("Use {}. Or r", known->replacement) : "R"));
}

// A norm's kernel updates its statistics in fp32. Narrower ones get the result afterwards.
void run_cast(Call& call, at::ScalarType type) {
  std::vector<std::pair<at::Tensor, at::Tensor>> statistics;
  for (size_t i = 0; call.facts().keeps_statistics && i < call.arguments().size(); ++i) {
    if (call.facts().roles[i] != Role::statistic) continue;
    map_tensors(call.arguments()[i], [&](const at::Tensor& tensor) {
      if (!is_castable(tensor, call) || tensor.scalar_type() == at::kFloat) return tensor;
      return statistics.emplace_back(tensor, widen(tensor)).second;
    });
  }
  run_on_route(call, type);
  for (const auto& [narrow, wide] : statistics) narrow.detach().copy_(wide);
}

void run_in(Call& call, at::ScalarType type) {
  cast_arguments(call, type);
  run_cast(call, type);
}

void run_following(Call& call, at::ScalarType type) {
  // Most ops of a model end here, and arithmetic has no tensor to cast.
  cast_arguments(call, type, /*tensors=*/!call.facts().promotes);
  run_cast(call, type);
}

// For an op that writes to its first argument. `finish` gets the fp32 result before it is rounded.
template <class Finish>
void run_in_place_in_fp32(Call& call, const Finish& finish) {
  const NoAutocast no_autocast;
  const at::Tensor target = call.arguments()[0].toTensor();
  call.arguments()[0] = widen(target);
  run_following(call, at::kFloat);
  call.results()[0] = target.copy_(finish(call.results()[0].toTensor()));
}

void run_mixed(Call& call, at::ScalarType data) {
  if (data == at::kFloat || call.facts().fp32_inside) {
    run_in(call, data);
  } else if (call.facts().custom) {
    // Someone else's op may have effects that must not be repeated.
    run_in(call, at::kFloat);
    cast_results(call, data);
  } else {
    run_recomputed(call);
  }
}

// Returns whether it has. An fp32 region keeps PyTorch's own kernels, to the bit.
bool run_fused(Call& call, const Decision& decision, at::ScalarType low) {
  const Fused& fused = call.facts().fused;
  if (fused.run == nullptr || fused.op_class != decision.op_class || call.device() != at::kCPU ||
      low == at::kFloat || (decision.output == Width::fp32 && fused.op_class != OpClass::fp32)) {
    return false;
  }
  // See Note [Comparable draws].
  if (observer() && argument_value(call, "dropout_p").value_or(0.0) != ArgumentValue(0.0)) {
    return false;
  }
  if (call.facts().multiplies) warn_once_of_widening(low);
  return fused.run(call);
}

// The arguments of a `low` op are cast already.
void run_unfused(Call& call, const Decision& decision, const Arrivals& arrivals,
                 at::ScalarType low) {
  // No kernel returns fp32 from 16-bit inputs, so that is fp32 arithmetic on rounded inputs.
  if (decision.op_class == OpClass::fp32 || decision.output == Width::fp32) {
    run_in(call, at::kFloat);
  } else if (decision.op_class == OpClass::low) {
    std::optional<LowSums> low_sums;
    if (decision.accumulate == Width::low && low == at::kHalf && call.device() == at::kCUDA) {
      low_sums.emplace();
    }
    run_cast(call, low);
  } else if (decision.op_class == OpClass::mixed) {
    run_mixed(call, arrivals.data);
  } else {
    run_following(call, arrivals.followed);
  }
}

void run_by_class(Call& call, const Decision& decision, const Arrivals& arrivals,
                  at::ScalarType low) {
  if (decision.op_class == OpClass::low) cast_arguments(call, low);
  if (!run_fused(call, decision, low)) run_unfused(call, decision, arrivals, low);
}

// For a call whose result would have the 16 bits of `dtype`.
void run_narrow(Call& call, const Decision& decision, const Arrivals& arrivals, at::ScalarType low,
                Dtype dtype) {
  const bool loses = decision.op_class == OpClass::follow && loses_number(call, dtype);
  if (call.facts().values->kind == Kind::draw_in_place) {
    const DrawLimits limits(call, dtype);
    run_in_place_in_fp32(call, [&](const at::Tensor& draws) { return limits.applied_to(draws); });
  } else if (loses && !arrivals.writes) {
    run_in(call, at::kFloat);
  } else if (loses && call.facts().roles[0] == Role::written) {
    run_in_place_in_fp32(call, [&](const at::Tensor& r) { return raised_into_range(r, dtype); });
  } else {
    const at::Tensor floor = floor_of_sum(call, dtype);
    run_by_class(call, decision, arrivals, low);
    if (floor.defined()) raise_to_floor(call.results()[0].toTensor(), floor);
  }
}

at::ScalarType type_of_result(const Decision& decision, const Arrivals& arrivals,
                              at::ScalarType low) {
  if (decision.op_class == OpClass::fp32 || decision.output == Width::fp32) return at::kFloat;
  return decision.op_class == OpClass::low ? low : arrivals.followed;
}

void run_decided(Call& call, const Decision& decision, const Arrivals& arrivals,
                 at::ScalarType low) {
  const Dtype dtype = find_dtype(type_of_result(decision, arrivals, low)).value_or(Dtype::fp32);
  if (dtype == Dtype::fp32 || in_backward() || in_users_function()) {
    run_by_class(call, decision, arrivals, low);
  } else if (decision.op_class == OpClass::mixed && !decision.stated && is_wide_softmax(call)) {
    run_wide_softmax(call);
  } else {
    run_narrow(call, decision, arrivals, low, dtype);
  }
  if (decision.output == Width::low) cast_results(call, low);
}

// Returns whether it has. See Note [Comparable draws].
bool draw_in_fp32(Call& call, const Decision& decision, const Arrivals& arrivals) {
  const KnownOp* known = call.facts().random ? find_op(call.facts().name) : nullptr;
  if (known == nullptr || (known->family != "random" && known->family != "dropout")) return false;
  const NoAutocast no_autocast;
  if (!arrivals.writes) {
    run_in(call, at::kFloat);
    if (decision.op_class != OpClass::fp32 && decision.output != Width::fp32) {
      cast_results(call, arrivals.widest);
    }
    return true;
  }
  if (call.facts().roles[0] != Role::written || !is_16_bit(arrivals.written) ||
      call.facts().values->kind == Kind::draw_in_place) {
    return false;
  }
  run_in_place_in_fp32(call, std::identity());
  return true;
}

void run_observed(Call& call, const Region& region, const Decision& decision,
                  const Arrivals& arrivals, at::ScalarType low) {
  std::vector<at::Tensor> tensors;
  const auto gather = [&](const at::Tensor& tensor) {
    if (is_castable(tensor, call)) tensors.push_back(tensor);
  };
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const Role role = call.facts().roles[i];
    if (role == Role::input || role == Role::written) for_each_tensor(call.arguments()[i], gather);
  }
  const auto show_results = [&] {
    const NoAutocast no_autocast;
    return observer()(call.facts().name, region.scope, decision.op_class == OpClass::low,
                      std::exchange(tensors, {}));
  }();
  if (!draw_in_fp32(call, decision, arrivals)) run_decided(call, decision, arrivals, low);
  for (const c10::IValue& result : call.results()) for_each_tensor(result, gather);
  const NoAutocast no_autocast;
  show_results(std::move(tensors));
}

// See Note [Islands].
void run_in_island(Call& call, const Region& region, const Arrivals& arrivals) {
  Decision decision = region.dtype == Dtype::fp32 ? Decision{} : decide(call, region, region.dtype);
  const bool chosen = arrivals.writes || call.has_dtype_argument();
  if (chosen || decision.op_class == OpClass::low || decision.op_class == OpClass::banned) {
    decision = {};
  }
  decision.output.reset();
  run_decided(call, decision, arrivals, at::kFloat);
}

bool run_with_casts(Call& call, const Region& region, const Arrivals& arrivals) {
  const OpFacts& facts = call.facts();
  const Dtype low =
      region.dtype == Dtype::fp32
          ? Dtype::fp32
          : find_dtype(at::autocast::get_autocast_dtype(call.device())).value_or(Dtype::fp32);
  const Decision decision = decide(call, region, low);
  if (decision.unknown) {
    report_unknown(facts, region);
    return false;
  }
  if (decision.op_class == OpClass::banned) refuse(facts, decision, low);
  // A destination or a `dtype` argument is the caller's own choice of type.
  const bool chosen = (arrivals.writes && !facts.custom) || call.has_dtype_argument();
  const bool follows = chosen || (decision.op_class == OpClass::low && !decision.output &&
                                  facts.multiplies && is_outer_product(call));
  if (observer() && !in_backward()) {
    run_observed(call, region, follows ? Decision{} : decision, arrivals, scalar_type(low));
  } else {
    run_decided(call, follows ? Decision{} : decision, arrivals, scalar_type(low));
  }
  return true;
}

// A kernel that converts a tensor for its own use counts on the type that it asks for.
bool is_kernels_conversion(const Call& call) {
  return call.facts().values->kind == Kind::conversion && !c10::InferenceMode::is_enabled() &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

bool run_fixed(Call& call, const Region& region, bool casts) {
  const bool cares = region.in_model || (casts && region.dtype != Dtype::fp32);
  if (!cares || InsideOp::active() || is_kernels_conversion(call) || in_backward() ||
      in_users_function())
    return false;
  note_readers_of_softmax(call);
  gather_repeated_uses(call);
  run_in_chosen_type(call, region);
  return true;
}

// Returns whether it has. A cast or a route would come between the op and the master. See Note
// [Edits of weights].
bool run_as_edit(Call& call, const Region& region) {
  const OpFacts& facts = call.facts();
  if (run_as_average(call, region)) return true;
  const c10::IValue& first = call.arguments()[0];
  if (facts.custom || !first.isTensor() || !may_have_master(first.toTensor())) return false;
  if (first.toTensor().requires_grad() && (autograd_records() || region.called_by_function)) {
    return false;
  }
  // A factor such as 0.999 would otherwise take the op to fp32, from the 16-bit values.
  const bool decays = facts.name == "aten::mul" && call.arguments()[1].isTensor() &&
                      call.arguments()[1].toTensor().dim() == 0;
  constexpr std::array kCopies = {"aten::clone", "aten::index", "aten::index_select",
                                  "aten::gather"};
  const bool copies = !region.infers && std::ranges::count(kCopies, facts.name) > 0;
  const bool may_edit = facts.roles[0] == Role::written || decays || copies;
  if (!may_edit || !has_master(first.toTensor())) return false;
  const UsersCopy users_copy;
  call.run();
  return true;
}

}  // namespace

Observer& observer() {
  thread_local Observer current;
  return current;
}

bool run_by_policy(Call& call, const Region& region) {
  const OpFacts& facts = call.facts();
  const bool casts = at::autocast::is_autocast_enabled(call.device());
  if (!call.arguments().empty() && run_as_edit(call, region)) return true;
  if (has_chosen_type(facts.values->kind)) return run_fixed(call, region, casts);
  if (!casts && (!region.in_model || in_backward())) return false;
  const Arrivals arrivals = survey(call);
  const bool has_floats = arrivals.data != at::ScalarType::Undefined;
  if (!has_floats && facts.custom) return false;
  if (InsideOp::active()) {
    // Types that differ are the outer op's mistake, and the inner kernel's to report.
    if (!run_part_of_cell(call)) run_on_route(call, arrivals.widest);
    return true;
  }
  note_readers_of_softmax(call);
  gather_repeated_uses(call);
  if (facts.values->kind == Kind::running_sum && call.has_dtype_argument() &&
      !in_users_function()) {
    widen_dtype_argument(call, region);
  }
  const Hint hint = hint_for_result(call);
  if (!has_floats) {
    call.run();
  } else if (!casts) {
    run_in_island(call, region, arrivals);
  } else if (!run_with_casts(call, region, arrivals)) {
    return false;
  }
  if (facts.values->kind == Kind::dropout) note_dropped_softmax(call.results()[0].toTensor());
  for (const c10::IValue& result : call.results()) {
    for_each_tensor(result, [&](const at::Tensor& tensor) { leave_hint(tensor, hint); });
  }
  return true;
}

}  // namespace mezzo
