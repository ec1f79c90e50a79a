#include "torch/routes/product.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm.h>
#include <ATen/record_function.h>

#include "torch/fused/fused.h"
#include "torch/routes/graph_ops.h"
#include "torch/routes/routes.h"
#include "torch/routes/tied_gradients.h"
#include "torch/routes/widening.h"

namespace mezzo {
namespace {

at::SymDimVector result_shape(const at::Tensor& left, const at::Tensor& right) {
  at::SymDimVector shape(left.sym_sizes());
  shape.back() = right.sym_size(-1);
  return shape;
}

// At small sizes, the views around a layer's products would cost more than those. So where autograd
// needs none, `transposed`, `as_rows` and `unflattened` dispatch no op.
bool needs_no_view(const at::Tensor& tensor) {
  return !at::GradMode::is_enabled() && is_on_host(tensor) && !tensor._fw_grad(0).defined();
}

at::Tensor transposed(const at::Tensor& matrices) {
  if (!needs_no_view(matrices)) return matrices.mT();
  at::DimVector sizes(matrices.sizes());
  at::DimVector strides(matrices.strides());
  std::swap(sizes.end()[-2], sizes.back());
  std::swap(strides.end()[-2], strides.back());
  return placed_in(matrices.storage(), matrices.scalar_type(), matrices, sizes, strides,
                   matrices.storage_offset());
}

// A bias is the usual addend, and needs no view either.
kernels::Matrices addend_for(const at::Tensor& addend, const at::Tensor& result) {
  if (addend.dim() != 1 || addend.size(0) != result.size(-1)) {
    return matrices_of(addend.expand_as(result));
  }
  return {.data = addend.const_data_ptr(),
          .dtype = dtype_of(addend),
          .batch_stride = 0,
          .row_stride = 0,
          .column_stride = static_cast<size_t>(addend.stride(0))};
}

// `result` is dense, and may be the addend.
void multiply_into(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                   double alpha, const std::optional<at::Tensor>& addend, double beta) {
  RECORD_FUNCTION("mezzo::gemm", {});
  kernels::multiply({.batch = left.dim() == 3 ? static_cast<size_t>(left.size(0)) : 1,
                     .rows = static_cast<size_t>(left.size(-2)),
                     .columns = static_cast<size_t>(right.size(-1)),
                     .depth = static_cast<size_t>(left.size(-1)),
                     .left = matrices_of(left),
                     .right = matrices_of(right),
                     .addend = addend ? addend_for(*addend, result) : kernels::Matrices{},
                     .alpha = static_cast<float>(alpha),
                     .beta = static_cast<float>(beta),
                     .result = mutable_span(result)},
                    torch_threads());
}

at::Tensor gemm(const at::Tensor& left, const at::Tensor& right, at::ScalarType type, double alpha,
                const std::optional<at::Tensor>& addend, double beta) {
  at::Tensor result = at::empty_symint(result_shape(left, right), left.options().dtype(type));
  if (!result.is_meta()) multiply_into(result, left, right, alpha, addend, beta);
  return result;
}

at::Tensor multiply(const at::Tensor& left, const at::Tensor& right, at::ScalarType type,
                    double alpha, std::optional<at::Tensor> addend, double beta) {
  // As in BLAS, a NaN in the addend does not get past a beta of zero.
  if (beta == 0) addend.reset();
  if (is_traced(left) ||
      (is_on_host(left) && is_on_host(right) && (!addend || is_on_host(*addend)))) {
    return call_graph_op<gemm>("mezzo::gemm", left, right, type, alpha, addend, beta);
  }
  at::Tensor sum = at::matmul(widen(left), widen(right));
  if (alpha != 1) sum = sum.mul(alpha);
  return (addend ? sum.add(*addend, beta) : sum).to(type);
}

// Of the rows of a matrix, as a product, which is several times faster than `sum` in 16 bits.
at::Tensor sum_of_rows(const at::Tensor& rows) {
  return widened_product(rows.new_ones_symint({1, rows.sym_size(0)}), rows, rows.scalar_type())[0];
}

struct Product : Function<Product> {
  struct Operand {
    at::ScalarType type;
    bool transposed;
  };
  struct Notes {
    Operand left;
    Operand right;
    double alpha;
    std::optional<double> beta;  // With an addend.
    bool adds_bias;
  };

  static Operand describe(const at::Tensor& matrix) {
    return {.type = matrix.scalar_type(),
            .transposed = TORCH_GUARD_OR_FALSE(
                matrix.sym_stride(-2).sym_eq(1).sym_and(matrix.sym_stride(-1).sym_ne(1)))};
  }

  static bool is_bias(const std::optional<at::Tensor>& addend, const at::Tensor& left,
                      const at::Tensor& right) {
    return addend && addend->dim() == 1 && left.dim() == 2 &&
           addend->scalar_type() == left.scalar_type() &&
           are_equal(addend->sym_size(0), right.sym_size(1));
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& left,
                            const at::Tensor& right, const std::optional<at::Tensor>& addend,
                            at::ScalarType type, double alpha, double beta) {
    // Each operand is needed only for the other's gradient.
    context->save_for_backward(
        {right.requires_grad() ? left : at::Tensor(), left.requires_grad() ? right : at::Tensor()});
    save_notes(context, Notes{.left = describe(left),
                              .right = describe(right),
                              .alpha = alpha,
                              .beta = addend ? std::optional(beta) : std::nullopt,
                              .adds_bias = is_bias(addend, left, right)});
    return multiply(left, right, type, alpha, addend, beta);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const Notes& notes = saved_notes<Notes>(context);
    const at::Tensor& gradient = gradients[0];
    // In its operand's layout, so that a weight can take it without a copy.
    const auto product = [&](const at::Tensor& a, const at::Tensor& b, Operand operand) {
      if (!operand.transposed) return widened_product(a, b, operand.type, notes.alpha);
      return transposed(widened_product(transposed(b), transposed(a), operand.type, notes.alpha));
    };
    variable_list result(6);
    if (context->needs_input_grad(0))
      result[0] = product(gradient, transposed(saved[1]), notes.left);
    if (context->needs_input_grad(1))
      result[1] = product(transposed(saved[0]), gradient, notes.right);
    // The engine sums any other addend's over the dimensions that were broadcast.
    if (notes.beta && context->needs_input_grad(2)) {
      const at::Tensor sums = notes.adds_bias ? sum_of_rows(gradient) : gradient;
      result[2] = *notes.beta == 1 ? sums : sums.mul(*notes.beta);
    }
    return result;
  }
};

at::Tensor as_rows(const at::Tensor& tensor) {
  const int64_t width = tensor.size(-1);
  if (!needs_no_view(tensor) || !tensor.is_contiguous()) return tensor.reshape({-1, width});
  return placed_in(tensor.storage(), tensor.scalar_type(), tensor, {tensor.numel() / width, width},
                   {width, 1}, tensor.storage_offset());
}

// Gives a new product the leading dimensions of `model`.
at::Tensor unflattened(at::Tensor rows, const at::Tensor& model) {
  at::DimVector shape(model.sizes());
  shape.back() = rows.size(1);
  if (!needs_no_view(rows) || !rows.is_contiguous()) return at::_unsafe_view(rows, shape);
  rows.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return rows;
}

at::Tensor linear_output(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias) {
  return unflattened(multiply(as_rows(input), transposed(weight), input.scalar_type(), 1, bias, 1),
                     input);
}

// One node in place of four. Its gradients are not views, so the engine can add to them in place.
struct Linear : Function<Linear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor()});
    save_notes(context, bias.has_value());
    return linear_output(input, weight, bias);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor rows = as_rows(gradients[0]);
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = unflattened(widened_product(rows, saved[1], rows.scalar_type()), gradients[0]);
    }
    if (context->needs_input_grad(1)) {
      result[1] = widened_product(transposed(rows), as_rows(saved[0]), rows.scalar_type());
      note_dense_gradient(1);
    }
    if (saved_notes<bool>(context) && context->needs_input_grad(2)) result[2] = sum_of_rows(rows);
    return result;
  }
};

bool can_multiply(const at::Tensor& left, const at::Tensor& right, int64_t dimensions,
                  const std::optional<at::Tensor>& addend) {
  const auto like_left = [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == left.scalar_type() && tensor.device() == left.device();
  };
  return left.dim() == dimensions && right.dim() == dimensions && like_left(right) &&
         are_equal(left.sym_size(-1), right.sym_size(-2)) &&
         (dimensions == 2 || are_equal(left.sym_size(0), right.sym_size(0))) &&
         (!addend || (like_left(*addend) && is_expandable(*addend, result_shape(left, right))));
}

TORCH_LIBRARY_FRAGMENT(mezzo, library) {
  define_graph_op(library,
                  "gemm(Tensor left, Tensor right, ScalarType dtype, float alpha, Tensor? addend, "
                  "float beta) -> Tensor",
                  torch::CppFunction(gemm));
}

}  // namespace

kernels::Matrices matrices_of(const at::Tensor& tensor) {
  return {.data = tensor.const_data_ptr(),
          .dtype = dtype_of(tensor),
          .batch_stride = tensor.dim() == 3 ? static_cast<size_t>(tensor.stride(0)) : 0,
          .row_stride = static_cast<size_t>(tensor.stride(-2)),
          .column_stride = static_cast<size_t>(tensor.stride(-1))};
}

at::Tensor widened_product(const at::Tensor& left, const at::Tensor& right, at::ScalarType type,
                           double alpha, const std::optional<at::Tensor>& addend, double beta) {
  const bool records =
      records_gradient(left) || records_gradient(right) || (addend && records_gradient(*addend));
  // Where no function can run, the tensors are not plain either, and `multiply` uses ATen's ops.
  return records && (is_traced(left) || (allows_functions(left) && allows_functions(right)))
             ? Product::apply(left, right, addend, type, alpha, beta)
             : multiply(left, right, type, alpha, addend, beta);
}

void write_product(at::Tensor result, const at::Tensor& left, const at::Tensor& right,
                   const std::optional<at::Tensor>& addend) {
  const at::ScalarType type = left.scalar_type();
  if (is_on_host(left) && is_16_bit(type) && has_own_products(type)) {
    multiply_into(result, left, right, 1, addend, 1);
  } else if (type == result.scalar_type()) {
    addend ? at::addmm_out(result, *addend, left, right) : at::mm_out(result, left, right);
  } else {
    addend ? at::add_out(result, *addend, left.mm(right)) : result.copy_(left.mm(right));
  }
}

// (input, weight, bias)
bool fuse_linear(Call& call) {
  const at::Tensor& input = call.arguments()[0].toTensor();
  const at::Tensor& weight = call.arguments()[1].toTensor();
  const std::optional<at::Tensor> bias = optional_tensor(call.arguments()[2]);
  const at::ScalarType type = input.scalar_type();
  if (!is_16_bit(type) || !has_own_products(type) || !fits_kernels(call) || input.dim() == 0 ||
      weight.dim() != 2 || weight.numel() == 0 || weight.scalar_type() != type ||
      input.size(-1) != weight.size(1) ||
      (bias && (bias->sizes() != weight.sizes().slice(0, 1) || bias->scalar_type() != type))) {
    return false;
  }
  finish_with(call, [&](std::span<c10::IValue> a) {
    return autograd_records() ? Linear::apply(input.dim() > 2 ? input.contiguous() : input,
                                              a[1].toTensor(), optional_tensor(a[2]))
                              : linear_output(input, weight, bias);
  });
  return true;
}

void run_product_widened(Call& call) {
  if (!allows_functions(call) && !fits_graph_ops(call)) {
    run_between_casts(call);
    return;
  }
  // (left, right) or (addend, left, right, beta, alpha)
  const std::span<c10::IValue> arguments = call.arguments();
  const bool adds = arguments.size() > 2;
  const std::optional<at::Tensor> addend = adds ? optional_tensor(arguments[0]) : std::nullopt;
  const at::Tensor& left = arguments[adds ? 1 : 0].toTensor();
  const at::Tensor& right = arguments[adds ? 2 : 1].toTensor();
  if (!can_multiply(left, right, call.facts().name.ends_with("bmm") ? 3 : 2, addend)) {
    // For PyTorch's own error message.
    is_traced(left) ? run_between_casts(call) : call.run();
    return;
  }
  finish_with(call, [&](std::span<c10::IValue> a) {
    return widened_product(left, right, left.scalar_type(), adds ? a[4].toScalar().toDouble() : 1,
                           addend, adds ? a[3].toScalar().toDouble() : 1);
  });
}

}  // namespace mezzo
