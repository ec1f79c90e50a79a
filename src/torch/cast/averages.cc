#include "torch/cast/averages.h"

#include "torch/cast/memory_notes.h"
#include "torch/cast/numbers.h"
#include "torch/cast/softmax.h"
#include "torch/cast/value_facts.h"
#include "torch/masters/edits.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

// A factor in a tensor counts, since reading it could wait for a GPU.
bool may_be_decay(const at::Tensor& factor) {
  constexpr double kFastestDecay = 0.75;
  const std::optional<double> number = finite_number(factor);
  return number ? kFastestDecay <= *number && *number < 1 : !factor.requires_grad();
}

// A term of an average has a master, unless it is fp32. Then it has this note.
struct WideTerm {
  bool is_term = false;
};

bool averages(Kind kind, const at::Tensor& tensor, const at::Tensor& other) {
  const bool fits = kind == Kind::product
                        ? other.dim() == 0
                        : is_plain(tensor) && is_plain(other) && tensor.sizes() == other.sizes();
  if (!fits || !tensor.has_storage()) return false;
  const bool is_wide = MemoryNotes<WideTerm>::instance().find(tensor.storage()).is_term;
  if (!is_wide && !has_master(tensor)) return false;
  const bool is_term = !is_claimed(tensor);
  if (kind == Kind::product) return is_term || may_be_decay(other);
  return is_wide ? has_master(other) : is_term || kind != Kind::sum;
}

bool is_recorded_average(const Call& call) {
  const Kind kind = call.facts().values->kind;
  if (kind != Kind::product && kind != Kind::sum && kind != Kind::difference &&
      kind != Kind::interpolation) {
    return false;
  }
  const std::span<c10::IValue> a = call.arguments();
  if (!a[0].isTensor() || !a[1].isTensor()) return false;
  const at::Tensor& first = a[0].toTensor();
  const at::Tensor& second = a[1].toTensor();
  if (!first.requires_grad() && !second.requires_grad()) return false;
  return ((may_have_master(first) && averages(kind, first, second)) ||
          (may_have_master(second) && averages(kind, second, first))) &&
         !call.op().schema().is_mutable();
}

}  // namespace

bool run_as_average(Call& call, const Region& region) {
  if (!region.in_model || region.infers || !is_recorded_average(call) || InsideOp::active() ||
      in_backward() || in_users_function()) {
    return false;
  }
  note_readers_of_softmax(call);
  gather_repeated_uses(call);
  const InAverage in_average;
  call.run();
  const at::Tensor& result = call.results()[0].toTensor();
  if (result.scalar_type() == at::kFloat && is_plain(result)) {
    MemoryNotes<WideTerm>::instance().set(result.storage(), {.is_term = true});
  }
  return true;
}

}  // namespace mezzo
