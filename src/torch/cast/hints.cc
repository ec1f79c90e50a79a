#include "torch/cast/hints.h"

#include <ATen/ops/aminmax.h>

#include <algorithm>
#include <optional>

#include "torch/cast/memory_notes.h"
#include "torch/cast/numbers.h"
#include "torch/cast/value_facts.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

using Hints = MemoryNotes<Hint>;

// Null for a tensor that takes no hint. bf16 has the range for sums of masks.
const c10::Storage* storage_for_hint(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const at::ScalarType type = tensor.scalar_type();
  const bool matters = type == at::kHalf || (type == at::kFloat && !tensor.requires_grad()) ||
                       has_large_integers(tensor);
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return matters && storage ? &storage : nullptr;
}

bool fits(Hint hint, at::ScalarType type) {
  if (!at::isFloatingType(type)) return hint == Hint::positions;
  return hint == Hint::mask || (hint == Hint::maybe_mask) == (type == at::kHalf);
}

// Of the floating tensors among a call's arguments.
struct Operands {
  std::optional<Hint> common;  // Of those with dimensions.
  int count = 0;
  bool has_mask = false;
  bool has_unseen_fill = false;
  bool has_integers = false;

  void add(const at::Tensor& tensor, Role role) {
    has_integers = has_integers || holds_counts(tensor);
    if (!tensor.is_floating_point()) return;
    const Hint hint = hint_of(tensor);
    has_mask |= hint == Hint::mask;
    if (tensor.dim() == 0) {
      has_unseen_fill |= role == Role::fill;
      return;
    }
    common = common.value_or(hint) == hint ? hint : Hint::none;
    ++count;
  }
};

Hint passed_on(const Call& call) {
  Operands operands;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    for_each_tensor(call.arguments()[i],
                    [&](const at::Tensor& tensor) { operands.add(tensor, call.facts().roles[i]); });
  }
  if (operands.has_mask || has_huge_number(call)) return Hint::mask;
  if (operands.has_unseen_fill) return Hint::maybe_mask;
  if (!operands.common) return operands.has_integers ? Hint::positions : Hint::none;
  const std::vector<NumberArgument>& numbers = call.facts().values->numbers;
  const bool is_product =
      operands.count == 2 && !numbers.empty() && numbers[0].meaning == Meaning::factor;
  return is_product && *operands.common == Hint::none ? Hint::no_mask : *operands.common;
}

}  // namespace

Hint hint_of(const at::Tensor& tensor) {
  const c10::Storage* storage = storage_for_hint(tensor);
  return storage != nullptr ? Hints::instance().find(*storage) : Hint::none;
}

// Only on the host can their values be read without waiting. Masks have a batch and a length.
bool holds_counts(const at::Tensor& tensor) {
  if (!has_large_integers(tensor)) return false;
  if (!is_on_host(tensor) || tensor.numel() == 0 || !c10::isSignedType(tensor.scalar_type())) {
    return hint_of(tensor) == Hint::positions || tensor.dim() <= 1;
  }
  return reads_as_counts(tensor);
}

bool reads_as_counts(const at::Tensor& integers) {
  const NoAutocast no_autocast;
  const auto [low, high] = at::aminmax(integers);
  return low.item<int64_t>() < -2 || high.item<int64_t>() > 2;  // As in `mask * 2 - 1`.
}

void leave_hint(const at::Tensor& tensor, Hint hint) {
  const c10::Storage* storage = storage_for_hint(tensor);
  if (storage == nullptr) return;
  if (hint != Hint::none && fits(hint, tensor.scalar_type())) {
    Hints::instance().set(*storage, hint);
  } else if (tensor.scalar_type() == at::kFloat && hint_of(tensor) == Hint::no_mask) {
    Hints::instance().set(*storage, Hint::none);  // It has been written to.
  }
}

Hint hint_for_result(const Call& call) {
  const ValueFacts& facts = *call.facts().values;
  if (facts.kind == Kind::wave || facts.kind == Kind::softmax) return Hint::no_mask;
  if (facts.kind == Kind::running_sum || facts.kind == Kind::steps) return Hint::positions;
  if (facts.kind == Kind::constant) return has_huge_number(call) ? Hint::mask : Hint::none;
  return facts.passes_hints ? passed_on(call) : Hint::none;
}

}  // namespace mezzo
