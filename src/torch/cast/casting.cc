#include "torch/cast/casting.h"

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <format>

#include "core/decision.h"
#include "core/einsum.h"
#include "core/formats.h"
#include "core/op_table.h"
#include "mezzo/error.h"
#include "torch/cast/low_sums.h"
#include "torch/cast/observer.h"
#include "torch/cast/operand_casts.h"
#include "torch/routes/routes.h"
#include "torch/routes/table.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

constexpr at::ScalarType kNone = at::ScalarType::Undefined;

// A GPU's ops also take numbers that lie on the CPU.
bool is_castable(const at::Tensor& tensor, const Call& call) {
  return tensor.defined() && find_dtype(tensor.scalar_type()) &&
         (tensor.device().type() == call.device() || (tensor.is_cpu() && tensor.dim() == 0));
}

at::ScalarType wider(at::ScalarType a, at::ScalarType b) {
  return a == kNone || a == b ? b : at::kFloat;
}

// The types in which a call's castable tensors arrive.
struct Arrivals {
  at::ScalarType data = kNone;     // Of the first input.
  at::ScalarType widest = kNone;   // As in torch, tensors without dimensions count last.
  at::ScalarType written = kNone;  // Of the first tensor that the op writes to.
  bool writes = false;
};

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
  return arrivals;
}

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

// Finite values stay finite: a row masked with -1e9 must not become NaN in the softmax.
at::Tensor saturated(const at::Tensor& tensor, Dtype dtype) {
  if (dtype == Dtype::fp32 || dtype == dtype_of(tensor)) return tensor.to(scalar_type(dtype));
  const at::Tensor wide = widen(tensor);
  const double limit = largest_finite(dtype);
  return at::where(wide.isinf(), wide, wide.clamp(-limit, limit)).to(scalar_type(dtype));
}

void saturate_number(c10::IValue& value, Dtype dtype) {
  if (dtype == Dtype::fp32 || !(value.isDouble() || value.isInt())) return;
  const double number = value.toScalar().toDouble();
  if (std::isfinite(number) && std::abs(number) > largest_finite(dtype)) {
    value = std::copysign(largest_finite(dtype), number);
  }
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
  if (call.has_sparse_gradient()) return cast_for_sparse_gradient(tensor, type);
  // An einsum of one operand may return a view of it.
  const bool reorders =
      call.facts().name == "aten::einsum" && call.arguments()[1].toListRef().size() == 1;
  return call.facts().multiplies && !reorders ? operands.add(tensor) : tensor.to(type);
}

// With `tensors` false, only numbers are brought into range.
void cast_arguments(Call& call, at::ScalarType type, bool tensors = true) {
  const Dtype dtype = find_dtype(type).value_or(Dtype::fp32);
  const NoAutocast no_autocast;
  OperandCasts operands(scalar_type(dtype));
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const Role role = call.facts().roles[i];
    if (role == Role::fill) saturate_number(call.arguments()[i], dtype);
    if (!tensors || role == Role::other || role == Role::written || role == Role::statistic)
      continue;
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

void run_following(Call& call, const Arrivals& arrivals) {
  const bool in_place = arrivals.written != kNone && !call.facts().custom;
  const at::ScalarType type = in_place ? arrivals.written : arrivals.widest;
  // Most ops of a model end here, and arithmetic has nothing to cast.
  if (!call.facts().promotes || call.facts().has_fill) {
    cast_arguments(call, type, /*tensors=*/!call.facts().promotes);
  }
  run_cast(call, type);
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
    run_following(call, arrivals);
  }
}

void run_decided(Call& call, const Decision& decision, const Arrivals& arrivals,
                 at::ScalarType low) {
  if (decision.op_class == OpClass::low) cast_arguments(call, low);
  if (!run_fused(call, decision, low)) run_unfused(call, decision, arrivals, low);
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
  if (call.facts().roles[0] != Role::written || !is_16_bit(arrivals.written)) return false;
  const at::Tensor target = call.arguments()[0].toTensor();
  call.arguments()[0] = widen(target);
  call.run();
  call.results()[0] = target.copy_(call.results()[0].toTensor());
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

}  // namespace

Observer& observer() {
  thread_local Observer current;
  return current;
}

bool run_by_policy(Call& call, const Region& region) {
  const OpFacts& facts = call.facts();
  const Arrivals arrivals = survey(call);
  if (arrivals.data == kNone) {
    if (facts.custom) return false;
    call.run();
    return true;
  }
  if (InsideOp::active()) {
    // Types that differ are the outer op's mistake, and the inner kernel's to report.
    run_on_route(call, arrivals.widest);
    return true;
  }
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

}  // namespace mezzo
