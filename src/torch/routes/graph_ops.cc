#include "torch/routes/graph_ops.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace mezzo {

std::function<bool(const at::Tensor&)>& is_traced_subclass() {
  thread_local std::function<bool(const at::Tensor&)> test;
  return test;
}

bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) && is_traced_subclass() &&
         tensor.is_cpu() && tensor.layout() == at::kStrided && !in_transform() &&
         is_traced_subclass()(tensor);
}

bool fits_graph_ops(const Call& call) { return fits_kernels(call) || all_tensors(call, is_traced); }

bool is_expandable(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef own = tensor.sym_sizes();
  return own.size() <= shape.size() &&
         std::equal(own.rbegin(), own.rend(), shape.rbegin(), [](const auto& from, const auto& to) {
           return are_equal(from, 1) || are_equal(from, to);
         });
}

void define_graph_op(torch::Library& library, const std::string& schema,
                     torch::CppFunction kernel) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str());
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel));
  library.impl(name.c_str(), c10::DispatchKey::Autograd,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace mezzo
