// torch's CPU kernel adds an embedding's gradient into 16-bit totals. This route sums in an fp32
// table of just the rows that were used.

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>

#include "torch/routes/graph_ops.h"
#include "torch/routes/tied_gradients.h"

namespace mezzo {
namespace {

// The rows that were used, and their gradients.
std::pair<at::Tensor, at::Tensor> sum_rows(const at::Tensor& gradient, const at::Tensor& indices,
                                           int64_t padding, bool by_frequency) {
  const auto [rows, positions, counts] =
      at::_unique2(indices.to(at::kLong), /*sorted=*/true, /*return_inverse=*/true);
  at::Tensor sums =
      at::embedding_dense_backward(widen(gradient), positions, rows.size(0), -1, by_frequency);
  if (padding >= 0) sums = sums.masked_fill(rows.eq(padding).unsqueeze(1), 0);
  return {rows, sums.to(gradient.scalar_type())};
}

// The sums, padded with rows of zeros to a size that a graph can know, and for each row of the
// table its place among them. A graph looks them up in the loop that adds a tied layer's gradient.
std::tuple<at::Tensor, at::Tensor> embedding_backward(const at::Tensor& gradient,
                                                      const at::Tensor& indices, c10::SymInt size,
                                                      int64_t padding, bool by_frequency) {
  const NoAutocast no_autocast;
  const at::Tensor padded =
      gradient.new_empty_symint({indices.sym_numel() + 1, gradient.sym_size(-1)});
  const at::Tensor places = indices.new_empty_symint({std::move(size)}, at::kLong);
  if (padded.is_meta()) return {padded, places};
  const auto [rows, sums] = sum_rows(gradient, indices, padding, by_frequency);
  const int64_t count = rows.size(0);
  padded.narrow(0, 0, count).copy_(sums);
  padded.slice(0, count).zero_();
  return {padded, places.fill_(count).index_copy_(0, rows, at::arange(count, rows.options()))};
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  define_graph_op(library,
                  "embedding_backward(Tensor gradient, Tensor indices, SymInt size, int padding, "
                  "bool by_frequency) -> (Tensor, Tensor)",
                  torch::CppFunction(embedding_backward));
}

struct Embedding : Function<Embedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& indices, int64_t padding, bool by_frequency) {
    context->save_for_backward({indices});
    save_notes(context, std::tuple(weight.sym_size(0), padding, by_frequency));
    return at::embedding(weight, indices);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const auto [size, padding, by_frequency] =
        saved_notes<std::tuple<c10::SymInt, int64_t, bool>>(context);
    const at::Tensor& gradient = gradients[0];
    const at::Tensor indices = context->get_saved_variables()[0];
    variable_list results(4);
    if (is_traced(gradient)) {
      const auto [sums, places] = call_graph_op<embedding_backward>(
          "mezzo::embedding_backward", gradient, indices, size, padding, by_frequency);
      results[0] = sums.index_select(0, places);
      return results;
    }
    const auto [rows, sums] = sum_rows(gradient, indices, padding, by_frequency);
    if (!needs_formula(gradients) && has_dense_gradient(0)) {
      results[0] = at::_sparse_coo_tensor_unsafe_symint(
          rows.unsqueeze(0), sums, {size, sums.size(1)}, sums.options().layout(at::kSparse),
          /*is_coalesced=*/true);
    } else {
      results[0] = sums.new_zeros_symint({size, sums.size(1)}).index_copy_(0, rows, sums);
    }
    return results;
  }
};

}  // namespace

// (weight, indices, padding_idx, scale_grad_by_freq, sparse)
void run_embedding(Call& call) {
  const at::Tensor& weight = call.arguments()[0].toTensor();
  const auto look_up = [&](std::span<c10::IValue> a) {
    return Embedding::apply(weight, a[1].toTensor(), a[2].toSymInt().guard_int(__FILE__, __LINE__),
                            a[3].toBool());
  };
  if (!records_gradient(weight) || call.has_sparse_gradient() || weight.dim() != 2) {
    call.run();
  } else if (fits_graph_ops(call)) {
    finish_with(call, look_up);
  } else {
    run_with_functions(call, look_up);
  }
}

}  // namespace mezzo
