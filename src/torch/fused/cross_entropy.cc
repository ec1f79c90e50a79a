#include "kernels/nn/cross_entropy.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/convert.h"
#include "torch/fused/cross_entropy.h"
#include "torch/fused/fused.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/recomputation.h"

namespace mezzo {
namespace {

struct LossSettings {
  int64_t ignored;
  double smoothing;
  bool copies;  // The logits, for a backward pass.
};

std::span<const int64_t> span_of(const at::Tensor& targets) {
  return {targets.const_data_ptr<int64_t>(), static_cast<size_t>(targets.numel())};
}

bool is_valid(int64_t target, int64_t classes, int64_t ignored) {
  return target == ignored || (target >= 0 && target < classes);
}

kernels::CrossEntropy loss_problem(const at::Tensor& logits, const at::Tensor& targets,
                                   int64_t ignored, double smoothing) {
  return {.logits = const_span(logits),
          .targets = span_of(targets),
          .classes = static_cast<size_t>(logits.size(1)),
          .ignored = ignored,
          .smoothing = static_cast<float>(smoothing)};
}

// Each row's loss and normalizer.
std::tuple<at::Tensor, at::Tensor> cross_entropy(const at::Tensor& logits,
                                                 const at::Tensor& targets, int64_t ignored,
                                                 double smoothing) {
  const at::Tensor losses = logits.new_empty_symint({logits.sym_size(0)}, at::kFloat);
  const at::Tensor normalizers = logits.new_empty_symint({logits.sym_size(0), 2}, at::kFloat);
  if (losses.is_meta()) return {losses, normalizers};
  for (const int64_t target : span_of(targets)) {
    TORCH_CHECK_INDEX(is_valid(target, logits.size(1), ignored), "Target ", target,
                      " is out of bounds.");
  }
  kernels::cross_entropy(
      loss_problem(logits, targets, ignored, smoothing), losses.mutable_data_ptr<float>(),
      static_cast<kernels::Normalizer*>(normalizers.mutable_data_ptr()), torch_threads());
  return {losses, normalizers};
}

at::Tensor cross_entropy_backward(const at::Tensor& logits, const at::Tensor& targets,
                                  int64_t ignored, double smoothing, const at::Tensor& normalizers,
                                  const at::Tensor& gradient, at::ScalarType type) {
  at::Tensor result = logits.new_empty_symint(logits.sym_sizes(), type);
  if (result.is_meta()) return result;
  kernels::cross_entropy_backward(
      loss_problem(logits.contiguous(), targets.contiguous(), ignored, smoothing),
      static_cast<const kernels::Normalizer*>(normalizers.contiguous().const_data_ptr()),
      gradient.contiguous().const_data_ptr<float>(), mutable_span(result), torch_threads());
  return result;
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  const std::string problem = "Tensor logits, Tensor targets, int ignored, float smoothing";
  define_graph_op(library, "cross_entropy(" + problem + ") -> (Tensor, Tensor)",
                  torch::CppFunction(cross_entropy));
  define_graph_op(library,
                  "cross_entropy_backward(" + problem +
                      ", Tensor normalizers, Tensor gradient, ScalarType dtype) -> Tensor",
                  torch::CppFunction(cross_entropy_backward));
}

// A trace has no values to look at, but it can follow `logits.float().view(...)` back.
at::Tensor narrowed_again(const at::Tensor& logits) {
  constexpr std::array kKeepValues = {"ViewBackward0", "UnsafeViewBackward0", "SliceBackward0",
                                      "CloneBackward0"};
  const torch::autograd::Node* node = logits.grad_fn().get();
  while (node != nullptr && std::ranges::count(kKeepValues, node->name()) > 0) {
    node = node->next_edge(0).function.get();
  }
  if (node == nullptr || node->name() != "ToCopyBackward0" || logits.scalar_type() != at::kFloat)
    return logits;
  const torch::autograd::Edge& edge = node->next_edge(0);
  const at::ScalarType type =
      edge.function->input_metadata(edge.input_nr).options().dtype().toScalarType();
  return is_16_bit(type) ? logits.to(type) : logits;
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
    const at::Tensor kept = settings->copies ? copy_to_save(logits) : logits;
    auto [losses, normalizers] = call_graph_op<cross_entropy>(
        "mezzo::cross_entropy", kept, targets, settings->ignored, settings->smoothing);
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
    if (graph_op_needs_formula(gradients)) return {by_formula(context, saved, gradients), {}, {}};
    const Notes& notes = saved_notes<Notes>(context);
    return {call_graph_op<cross_entropy_backward>(
                "mezzo::cross_entropy_backward", saved[0], saved[1], notes.settings.ignored,
                notes.settings.smoothing, saved[2], gradients[0], notes.type),
            {},
            {}};
  }
};

// (logits, targets, weight, reduction, ignore_index, label_smoothing)
bool is_ordinary_loss(std::span<c10::IValue> a) {
  const at::Tensor& logits = a[0].toTensor();
  const at::Tensor& targets = a[1].toTensor();
  const std::optional<at::Tensor> weight = optional_tensor(a[2]);
  const double smoothing = a[5].toDouble();
  if (logits.dim() < 2 || !TORCH_GUARD_OR_FALSE(logits.sym_numel().sym_gt(0)) ||
      !find_dtype(logits.scalar_type()) || targets.scalar_type() != at::kLong || !a[4].isInt() ||
      smoothing < 0 || smoothing > 1) {
    return false;
  }
  at::SymDimVector shape(logits.sym_sizes());
  shape.erase(shape.begin() + 1);
  const c10::SymInt classes = logits.sym_size(1);
  // Rows shorter than a vector or two, as of pixels' classes, go faster across the rows.
  return TORCH_GUARD_OR_FALSE(classes.sym_ge(32)) &&
         std::ranges::equal(targets.sym_sizes(), shape, are_equal) &&
         (!weight ||
          (smoothing == 0 && weight->dim() == 1 && are_equal(weight->sym_size(0), classes) &&
           find_dtype(weight->scalar_type()) && !weight->requires_grad()));
}

at::Tensor reduce(const at::Tensor& losses, const at::Tensor& targets, std::span<c10::IValue> a) {
  at::Tensor counts = targets.ne(a[4].toInt());
  at::Tensor weighted = losses;
  if (const auto weight = optional_tensor(a[2])) {
    counts = widen(*weight).index_select(0, targets.mul(counts)).where(counts, 0);
    weighted = losses.mul(counts);
  }
  if (a[3].toInt() == at::Reduction::None) return weighted.view_symint(a[1].toTensor().sym_sizes());
  if (a[3].toInt() == at::Reduction::Sum) return weighted.sum();
  return weighted.sum().div(counts.sum());
}

}  // namespace

std::optional<at::Tensor> replace_by_slopes(const at::Tensor& logits, const at::Tensor& targets,
                                            const std::optional<at::Tensor>& factors,
                                            int64_t ignored, double smoothing) {
  const auto is_known = [&](int64_t target) { return is_valid(target, logits.size(1), ignored); };
  if (!is_on_host(logits) || !is_on_host(targets) ||
      !std::ranges::all_of(span_of(targets), is_known)) {
    return std::nullopt;
  }
  at::Tensor losses = at::empty({logits.size(0)}, at::kFloat);
  kernels::cross_entropy_with_gradient(
      loss_problem(logits, targets, ignored, smoothing), losses.mutable_data_ptr<float>(),
      factors ? factors->const_data_ptr<float>() : nullptr, mutable_span(logits), torch_threads());
  return losses;
}

bool fuse_cross_entropy(Call& call) {
  const std::span<c10::IValue> a = call.arguments();
  if (!fits_graph_ops(call) || !is_ordinary_loss(a)) return false;
  finish_with(call, [&](auto /*arguments*/) {
    const at::Tensor& given = a[0].toTensor();
    const at::Tensor logits = is_traced(given) ? narrowed_again(given) : given;
    const LossSettings settings = {.ignored = a[4].toInt(),
                                   .smoothing = a[5].toDouble(),
                                   .copies = records_gradient(logits) && !is_traced(logits)};
    const at::Tensor targets = a[1].toTensor().contiguous().view(-1);
    const at::Tensor rows = logits.dim() == 2 ? logits : logits.movedim(1, -1).flatten(0, -2);
    return reduce(CrossEntropy::apply(rows.contiguous(), targets, &settings), targets, a);
  });
  return true;
}

}  // namespace mezzo
