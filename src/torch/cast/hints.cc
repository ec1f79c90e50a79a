#include "torch/cast/hints.h"

#include <ATen/ops/aminmax.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "torch/cast/numbers.h"
#include "torch/cast/value_facts.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

class Hints {
 public:
  static Hints& instance() {
    static Hints& hints = *new Hints;  // Other threads may outlive the statics.
    return hints;
  }

  Hint find(const c10::Storage& storage) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found == entries_.end() ? Hint::none : found->second.hint;
  }

  void set(const c10::Storage& storage, Hint hint) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() > sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
      sweep_at_ = (2 * entries_.size()) + 64;
    }
    entries_.insert_or_assign(storage.unsafeGetStorageImpl(),
                              Entry{.storage = storage.getWeakStorageImpl(), .hint = hint});
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the address from being reused.
    Hint hint = Hint::none;
  };

  std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
  size_t sweep_at_ = 0;
};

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
  return storage != nullptr && is_watched(*storage) ? Hints::instance().find(*storage) : Hint::none;
}

// Only on the host can their values be read without waiting. Masks have a batch and a length.
bool holds_counts(const at::Tensor& tensor) {
  if (!has_large_integers(tensor)) return false;
  if (!is_on_host(tensor) || tensor.numel() == 0 || !c10::isSignedType(tensor.scalar_type())) {
    return hint_of(tensor) == Hint::positions || tensor.dim() <= 1;
  }
  const NoAutocast no_autocast;
  const auto [low, high] = at::aminmax(tensor);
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
