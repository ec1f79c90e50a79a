#include "torch/cast/softmax.h"

#include <ATen/ops/_softmax_backward_data.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <vector>

#include "core/formats.h"
#include "torch/cast/operand_casts.h"
#include "torch/cast/value_facts.h"
#include "torch/routes/functions.h"

namespace mezzo {
namespace {

// A tensor's memory, for as long as something else keeps it.
struct WeakValues {
  explicit WeakValues(const at::Tensor& tensor)
      : storage(tensor.storage().getWeakStorageImpl()),
        counter(tensor.unsafeGetTensorImpl()->version_counter()),
        version(counter.current_version()) {}

  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() ==
           storage._unsafe_get_target();
  }
  [[nodiscard]] bool is_unchanged() const { return counter.current_version() == version; }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  c10::VariableVersion counter;
  uint32_t version;
};

// The two results of one softmax in attention. Its node in autograd's graph owns this.
struct Probabilities {
  WeakValues wide;
  WeakValues narrow;
  at::ScalarType narrow_type;
  c10::Storage kept;                // That of `wide`, if backward needs it.
  std::vector<WeakValues> dropped;  // What dropout has made of `wide`.
  c10::Storage held;                // That of `wide`, while an op may still read one of those.
  bool is_in_dropout = false;

  [[nodiscard]] bool is_read_by(const Call& call) const {
    bool reads = false;
    for (const c10::IValue& argument : call.arguments()) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        const auto holds = [&](const WeakValues& values) { return values.holds(tensor); };
        reads = reads || holds(wide) || std::ranges::any_of(dropped, holds);
      });
    }
    return reads;
  }

  void forget_unused() {
    std::erase_if(dropped, [](const WeakValues& each) { return each.storage.expired(); });
    if (dropped.empty()) held = {};
  }

  void keep_wide() {
    kept = c10::Storage(wide.storage.lock());
    held = {};
  }
};

// Those of this thread's region whose fp32 result no demanding op has read yet.
std::vector<std::weak_ptr<Probabilities>>& unread() {
  thread_local std::vector<std::weak_ptr<Probabilities>> all;
  return all;
}

at::Tensor gradient_of_logits(const at::Tensor& gradient, const at::Tensor& wide, int64_t dim) {
  return at::_softmax_backward_data(gradient, wide, dim, at::kFloat);
}

struct SoftmaxSavingLogits : Function<SoftmaxSavingLogits> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits, int64_t dim) {
    context->save_for_backward({logits});
    save_notes(context, dim);
    return widen(logits).softmax(dim);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const int64_t dim = saved_notes<int64_t>(context);
    const at::Tensor wide = widen(context->get_saved_variables()[0]).softmax(dim);
    return {gradient_of_logits(gradients[0], wide, dim), {}};
  }
};

// The rounded probabilities are an output, so that a second derivative can go through them.
struct SoftmaxSavingRounded : Function<SoftmaxSavingRounded> {
  using Notes = std::shared_ptr<Probabilities>;

  static variable_list forward(AutogradContext* context, const at::Tensor& logits) {
    const at::Tensor wide = widen(logits).softmax(-1);
    const at::Tensor narrow = wide.to(logits.scalar_type());
    const Notes notes =
        std::make_shared<Probabilities>(Probabilities{.wide = WeakValues(wide),
                                                      .narrow = WeakValues(narrow),
                                                      .narrow_type = narrow.scalar_type()});
    unread().push_back(notes);
    save_notes(context, notes);
    context->save_for_backward({narrow});
    context->set_materialize_grads(false);
    return {wide, narrow};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    at::Tensor gradient = gradients[0];
    if (gradients[1].defined()) {
      gradient = gradient.defined() ? gradient + gradients[1] : widen(gradients[1]);
    }
    if (!gradient.defined()) return {at::Tensor()};
    return {gradient_of_logits(gradient, probabilities(context), -1)};
  }

  static at::Tensor probabilities(AutogradContext* context) {
    Probabilities& notes = *saved_notes<Notes>(context);
    const at::Tensor narrow = context->get_saved_variables()[0];
    if (!notes.kept || !notes.wide.is_unchanged()) return widen(narrow);
    const at::Tensor wide = placed_in(notes.kept, at::kFloat, narrow.contiguous(), 0);
    if (!torch::autograd::get_current_graph_task_keep_graph()) notes.kept = {};
    return at::GradMode::is_enabled() ? wide + (narrow - narrow.detach()) : wide;
  }
};

bool is_over_last_dimension(const Call& call) {
  const int64_t dim = call.arguments()[1].toInt();
  const int64_t rank = call.arguments()[0].toTensor().dim();
  return rank >= 2 && (dim == -1 || dim == rank - 1);
}

bool is_square(const at::Tensor& scores) {
  return TORCH_GUARD_OR_FALSE(scores.sym_size(-1).sym_eq(scores.sym_size(-2)));
}

// In three dimensions, a long row is more likely a vocabulary.
bool looks_like_attention(const at::Tensor& scores) {
  constexpr int64_t kMostKeys = 4096;
  return scores.dim() > 3 || is_square(scores) ||
         (scores.dim() == 3 && scores.size(-1) <= kMostKeys);
}

}  // namespace

// (self, dim, dtype)
bool is_wide_softmax(const Call& call) {
  if (call.facts().values->kind != Kind::softmax || !call.arguments()[1].isInt()) return false;
  const at::Tensor& scores = call.arguments()[0].toTensor();
  if (!is_16_bit(scores.scalar_type())) return false;
  return has_narrow_range(dtype_of(scores)) || scores.is_nested() || scores.dim() != 4 ||
         !is_over_last_dimension(call) || !is_square(scores);
}

void run_wide_softmax(Call& call) {
  const at::Tensor logits = call.arguments()[0].toTensor();
  const NoAutocast no_autocast;
  if (!records_gradient(logits) || !allows_functions(logits) || !is_plain(logits)) {
    call.arguments()[0] = widen(logits);
    call.run();
  } else if (is_over_last_dimension(call) && looks_like_attention(logits)) {
    std::erase_if(unread(), [](const std::weak_ptr<Probabilities>& entry) {
      const std::shared_ptr<Probabilities> earlier = entry.lock();
      return !earlier || earlier->wide.storage.expired();
    });
    call.finish(SoftmaxSavingRounded::apply(logits)[0]);
  } else {
    // The caller is free to write to the logits afterwards.
    call.finish(SoftmaxSavingLogits::apply(logits.clone(), call.arguments()[1].toInt()));
  }
}

at::Tensor saved_probabilities(const at::Tensor& tensor, at::ScalarType type) {
  for (const std::weak_ptr<Probabilities>& entry : unread()) {
    const std::shared_ptr<Probabilities> found = entry.lock();
    if (!found || !found->wide.holds(tensor) || found->narrow_type != type) continue;
    c10::Storage storage(found->narrow.storage.lock());
    if (!storage || !found->wide.is_unchanged() || !found->narrow.is_unchanged() ||
        !records_gradient(tensor) || !tensor.is_non_overlapping_and_dense()) {
      break;
    }
    at::Tensor narrow = placed_in(std::move(storage), type, tensor, tensor.storage_offset());
    narrow.unsafeGetTensorImpl()->set_version_counter(found->narrow.counter);
    record_copy(tensor, narrow);
    return narrow;
  }
  return {};
}

void note_readers_of_softmax(const Call& call) {
  if (unread().empty()) return;
  const ValueFacts& facts = *call.facts().values;
  const bool stays_wide = facts.kind == Kind::conversion && call.has_dtype_argument() &&
                          !is_16_bit(call.argument("dtype").toScalarType());
  std::erase_if(unread(), [&](const std::weak_ptr<Probabilities>& entry) {
    const std::shared_ptr<Probabilities> found = entry.lock();
    if (found) found->forget_unused();
    if (!found || found->wide.storage.expired()) return true;
    found->is_in_dropout = facts.kind == Kind::dropout && found->is_read_by(call);
    if (found->is_in_dropout) found->held = c10::Storage(found->wide.storage.lock());
    if (facts.bears_rounding && !stays_wide) return false;
    if (facts.bears_bf16 && found->narrow_type == at::kBFloat16) return false;
    const bool reads = found->is_read_by(call);
    if (reads) found->keep_wide();
    return reads;
  });
}

void note_dropped_softmax(const at::Tensor& result) {
  for (const std::weak_ptr<Probabilities>& entry : unread()) {
    const std::shared_ptr<Probabilities> found = entry.lock();
    if (!found || !std::exchange(found->is_in_dropout, false)) continue;
    if (records_gradient(result) && result.has_storage() && !found->wide.holds(result)) {
      found->dropped.emplace_back(result);
    }
  }
}

void note_escaped_softmaxes() {
  for (const std::weak_ptr<Probabilities>& entry : std::exchange(unread(), {})) {
    if (const std::shared_ptr<Probabilities> found = entry.lock()) {
      found->forget_unused();
      found->keep_wide();
    }
  }
}

}  // namespace mezzo
