#include "kernels/nn/cross_entropy.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/convert.h"
#include "torch/fused/fused.h"
#include "torch/routes/recomputation.h"

namespace mezzo {
namespace {

struct LossSettings {
  int64_t ignored;
  double smoothing;
  bool saves;  // For a backward pass.
};

std::span<const int64_t> span_of(const at::Tensor& targets) {
  return {targets.const_data_ptr<int64_t>(), static_cast<size_t>(targets.numel())};
}

kernels::CrossEntropy loss_problem(const at::Tensor& logits, const at::Tensor& targets,
                                   const LossSettings& settings) {
  return {.logits = const_span(logits),
          .targets = span_of(targets),
          .classes = static_cast<size_t>(logits.size(1)),
          .ignored = settings.ignored,
          .smoothing = static_cast<float>(settings.smoothing)};
}

// A copy, because after PyTorch's loss the caller may write to the logits. Models call
// `logits.float()` before the loss, and those fit in 16 bits without loss.
at::Tensor copy_to_save(const at::Tensor& logits) {
  const at::ScalarType low = at::autocast::get_autocast_dtype(at::kCPU);
  if (logits.scalar_type() == at::kFloat && is_16_bit(low)) {
    at::Tensor copy = at::empty_like(logits, low);
    if (kernels::convert_exactly(const_span(logits), mutable_span(copy), torch_threads())) {
      return copy;
    }
  }
  return logits.clone();
}

// One loss for each row.
struct CrossEntropy : Function<CrossEntropy> {
  struct Notes {
    LossSettings settings;
    at::ScalarType type;
    torch::autograd::Edge origin;  // Of the logits, which joins their copy to the graph.
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& targets, const LossSettings* settings) {
    const at::Tensor kept = settings->saves ? copy_to_save(logits) : logits;
    at::Tensor losses = at::empty({logits.size(0)}, at::kFloat);
    const at::Tensor normalizers = at::empty({logits.size(0), 2}, at::kFloat);
    kernels::cross_entropy(loss_problem(kept, targets, *settings), losses.mutable_data_ptr<float>(),
                           static_cast<kernels::Normalizer*>(normalizers.mutable_data_ptr()),
                           torch_threads());
    save_typed(context, {kept, targets, normalizers});
    save_notes(context, Notes{.settings = *settings,
                              .type = logits.scalar_type(),
                              .origin = torch::autograd::impl::gradient_edge(logits)});
    return losses;
  }

  static at::Tensor by_formula(AutogradContext* context, const variable_list& saved,
                               const variable_list& gradients) {
    const Notes& notes = saved_notes<Notes>(context);
    const at::Tensor logits = saved[0].to(notes.type, /*non_blocking=*/false, /*copy=*/true);
    torch::autograd::impl::set_gradient_edge(logits, notes.origin);
    const auto formula = [&](const variable_list& in) {
      return variable_list{at::cross_entropy_loss(in[0], saved[1], {}, at::Reduction::None,
                                                  notes.settings.ignored,
                                                  notes.settings.smoothing)};
    };
    return differentiate(formula, context, {logits}, gradients)[0];
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = saved_typed(context);
    if (needs_formula(gradients)) return {by_formula(context, saved, gradients), {}, {}};
    const Notes& notes = saved_notes<Notes>(context);
    const at::Tensor result = at::empty(saved[0].sizes(), notes.type);
    kernels::cross_entropy_backward(
        loss_problem(saved[0].contiguous(), saved[1].contiguous(), notes.settings),
        static_cast<const kernels::Normalizer*>(saved[2].contiguous().const_data_ptr()),
        gradients[0].contiguous().const_data_ptr<float>(), mutable_span(result), torch_threads());
    return {result, {}, {}};
  }
};

// (logits, targets, weight, reduction, ignore_index, label_smoothing)
bool is_ordinary_loss(std::span<c10::IValue> a) {
  const at::Tensor& logits = a[0].toTensor();
  const at::Tensor& targets = a[1].toTensor();
  const std::optional<at::Tensor> weight = optional_tensor(a[2]);
  const double smoothing = a[5].toDouble();
  if (logits.dim() < 2 || logits.numel() == 0 || !find_dtype(logits.scalar_type()) ||
      targets.scalar_type() != at::kLong || !a[4].isInt() || smoothing < 0 || smoothing > 1) {
    return false;
  }
  at::DimVector shape(logits.sizes());
  shape.erase(shape.begin() + 1);
  const int64_t classes = logits.size(1);
  // Rows shorter than a vector or two, as of pixels' classes, go faster across the rows.
  return classes >= 32 && targets.sizes() == at::IntArrayRef(shape) &&
         (!weight || (smoothing == 0 && weight->sizes() == at::IntArrayRef{classes} &&
                      find_dtype(weight->scalar_type()) && !weight->requires_grad()));
}

at::Tensor reduce(const at::Tensor& losses, const at::Tensor& targets, std::span<c10::IValue> a) {
  at::Tensor counts = targets.ne(a[4].toInt());
  at::Tensor weighted = losses;
  if (const auto weight = optional_tensor(a[2])) {
    counts = widen(*weight).index_select(0, targets.mul(counts)).where(counts, 0);
    weighted = losses.mul(counts);
  }
  if (a[3].toInt() == at::Reduction::None) return weighted.view(a[1].toTensor().sizes());
  if (a[3].toInt() == at::Reduction::Sum) return weighted.sum();
  return weighted.sum().div(counts.sum());
}

}  // namespace

bool fuse_cross_entropy(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  if (!fits_kernels(call) || !is_ordinary_loss(a)) return false;
  const NoAutocast no_autocast;
  const LossSettings settings = {.ignored = a[4].toInt(),
                                 .smoothing = a[5].toDouble(),
                                 .saves = records_gradient(a[0].toTensor())};
  const int64_t classes = a[0].toTensor().size(1);
  const at::Tensor targets = a[1].toTensor().contiguous().view(-1);
  const auto is_valid = [&](int64_t target) {
    return target == settings.ignored || (target >= 0 && target < classes);
  };
  if (!std::ranges::all_of(span_of(targets), is_valid)) return false;
  run_with_functions(call, [&](auto /*arguments*/) {
    const at::Tensor& logits = a[0].toTensor();
    const at::Tensor rows = logits.dim() == 2 ? logits : logits.movedim(1, -1).flatten(0, -2);
    return reduce(CrossEntropy::apply(rows.contiguous(), targets, &settings), targets, a);
  });
  return true;
}

}  // namespace mezzo
