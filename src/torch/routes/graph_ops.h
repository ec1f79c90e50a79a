#pragma once

// Note [Kernels in compiled graphs]
// A kernel reads memory, and the tensors that torch.compile traces have none. So the kernels that
// beat the backend's own are also ops, such as `mezzo::gemm`. Their routes and autograd functions
// run during a trace as they do otherwise, on sizes that may be symbols, and the graph records
// those ops. Each allocates its results, and on the device `meta` does no more than that.

#include <torch/library.h>

#include <functional>
#include <string>

#include "torch/routes/functions.h"

namespace mezzo {

// Tells the tensors of this thread's trace from other subclasses. Empty outside such a trace.
std::function<bool(const at::Tensor&)>& is_traced_subclass();

// Whether it stands for plain memory on the host, in a graph that may call mezzo's ops.
bool is_traced(const at::Tensor& tensor);

// As `fits_kernels`, for the kernels that are ops too.
bool fits_graph_ops(const Call& call);

// As `needs_formula`, likewise.
inline bool graph_op_needs_formula(const variable_list& gradients) {
  return needs_formula(gradients) && (at::GradMode::is_enabled() || !is_traced(gradients[0]));
}

// Both say no where a size depends on data, and no one knows it yet.
inline bool are_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}
bool is_expandable(const at::Tensor& tensor, c10::SymIntArrayRef shape);

// `schema` is without the namespace. Autograd is the caller's business.
void define_graph_op(torch::Library& library, const std::string& schema, torch::CppFunction kernel);

// Spares a call that is not traced the way through the dispatcher.
template <auto kKernel, class... Rest>
auto call_graph_op(const char* name, const at::Tensor& first, const Rest&... rest) {
  if (!is_traced(first)) return kKernel(first, rest...);
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  return op.typed<std::remove_pointer_t<decltype(kKernel)>>().call(first, rest...);
}

}  // namespace mezzo
