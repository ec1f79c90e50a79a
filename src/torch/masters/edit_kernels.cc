// Which ops may be edits, and their kernels. See Note [Edits of weights].

#include <ATen/Operators.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "torch/cast/call.h"
#include "torch/masters/edits.h"
#include "torch/step/scaled_gradients.h"

namespace mezzo {
namespace {

namespace ops = at::_ops;

constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
// As in `keys_after`, but known at compile time.
constexpr c10::DispatchKeySet kLater = c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey) |
                                       c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher);

template <class Argument, class Visit>
void visit_tensors(const Argument& argument, const Visit& visit) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    visit(argument);
  } else if constexpr (std::is_same_v<Argument, at::ITensorListRef>) {
    for (const at::Tensor& tensor : argument) visit(tensor);
  }
}

// `is_edit` casts doubt on the scale of what the op writes to, so it is asked last.
void run_boxed(Edit edit, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               c10::Stack& stack, bool may_be_scaled, c10::function_ref<bool()> is_edit) {
  const auto try_as_edit = [&] {
    const bool edits = is_edit();
    if (edits) run_edit(edit, op, keys, stack);
    return edits;
  };
  if (may_be_scaled && run_on_true_gradient(op, keys, stack, try_as_edit)) return;
  if (!try_as_edit()) op.redispatchBoxed(keys, &stack);
}

// For the ops that every step is full of, where boxing the arguments would cost more than the test.
template <Edit kEdit, class Op, class Schema = Op::schema>
struct Unboxed;

template <Edit kEdit, class Op, class Result, class... Arguments>
struct Unboxed<kEdit, Op, Result(Arguments...)> {
  static Result run(c10::DispatchKeySet keys, Arguments... arguments) {
    static const bool minds = minds_scale(Op::name);
    bool suspect = false;
    const auto look = [&](const at::Tensor& tensor) { suspect |= may_have_master(tensor); };
    (visit_tensors(arguments, look), ...);
    const bool passes_scale =
        suspect && kEdit != Edit::like && (kEdit == Edit::copy || !std::is_reference_v<Result>);
    const bool may_be_scaled = (minds || passes_scale) && may_meet_scaled_gradients();
    const bool edits = (suspect && is_edit(arguments...)) || mixes_types_in_backward(arguments...);
    if (!edits && !may_be_scaled) return Op::redispatch(keys & kLater, arguments...);
    static const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    c10::Stack stack = c10::impl::boxArgs<Arguments...>(arguments...);
    run_boxed(kEdit, op, keys & kLater, stack, may_be_scaled, [&] { return edits; });
    if constexpr (std::is_reference_v<Result>) {
      return std::get<0>(std::tie(arguments...));
    } else {
      return std::move(stack.back()).toTensor();
    }
  }

  // Its forward has saved what the policy's casts have made.
  static bool mixes_types_in_backward(Arguments... arguments) {
    if constexpr (kEdit != Edit::product) return false;
    bool has_fp32 = false;
    bool has_16_bits = false;
    const auto look = [&](const at::Tensor& tensor) {
      has_fp32 |= tensor.scalar_type() == at::kFloat;
      has_16_bits |= is_16_bit(tensor.scalar_type());
    };
    (visit_tensors(arguments, look), ...);
    return has_fp32 && has_16_bits && torch::autograd::get_current_graph_task_id() >= 0;
  }

  static bool is_edit(Arguments... arguments) {
    if constexpr (!std::is_reference_v<Result>) {
      bool requires_grad = false;
      const auto look = [&](const at::Tensor& tensor) { requires_grad |= tensor.requires_grad(); };
      (visit_tensors(arguments, look), ...);
      if (!may_read_masters(kEdit, requires_grad)) return false;
    }
    Operands operands;
    const auto add = [&](bool written) {
      return [&operands, written](const at::Tensor& tensor) { operands.add(tensor, written); };
    };
    (visit_tensors(arguments, add(std::is_same_v<Arguments, at::Tensor&>)), ...);
    return operands.amount_to(kEdit);
  }
};

template <Edit kEdit, class... Ops>
void add_unboxed(torch::Library& library) {
  const auto name = [](std::string base, std::string_view overload) {
    return overload.empty() ? base : base.append(".").append(overload);
  };
  (library.impl(name(Ops::name, Ops::overload_name).c_str(), TORCH_FN((&Unboxed<kEdit, Ops>::run))),
   ...);
}

class Boxed final : public c10::OperatorKernel {
 public:
  Boxed(Edit edit, bool minds_scale) : edit_(edit), minds_scale_(minds_scale) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    bool suspect = false;
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& each) { suspect |= may_have_master(each); });
    }
    const bool may_be_scaled = (minds_scale_ || suspect) && may_meet_scaled_gradients();
    run_boxed(edit_, op, keys & kLater, *stack, may_be_scaled, [&] {
      return edit_ == Edit::factorization ? can_have_master(arguments[0].toTensor())
                                          : suspect && is_edit(op, arguments);
    });
  }

 private:
  [[nodiscard]] bool is_edit(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) const {
    const std::vector<c10::Argument>& schema = op.schema().arguments();
    Operands operands;
    for (size_t i = 0; i < schema.size(); ++i) {
      for_each_tensor(arguments[i],
                      [&](const at::Tensor& each) { operands.add(each, is_written(schema[i])); });
    }
    return operands.amount_to(edit_);
  }

  Edit edit_;
  bool minds_scale_;  // See Note [Clipping by hand].
};

// The ops without a write that are too rare in a step to need an unboxed kernel.
constexpr auto kReaders = std::to_array<std::pair<std::string_view, Edit>>({
    {"aten::clamp", Edit::arithmetic},
    {"aten::clamp_min", Edit::arithmetic},
    {"aten::clamp_max", Edit::arithmetic},
    {"aten::masked_fill", Edit::arithmetic},
    {"aten::nan_to_num", Edit::arithmetic},
    {"aten::softshrink", Edit::arithmetic},
    {"aten::hardshrink", Edit::arithmetic},
    {"aten::index", Edit::look_up},
    {"aten::gather", Edit::look_up},
    {"aten::addmv", Edit::product},
    {"aten::baddbmm", Edit::product},
    {"aten::linalg_qr", Edit::factorization},
    {"aten::geqrf", Edit::factorization},
    {"aten::linalg_householder_product", Edit::factorization},
});

// These change where a tensor lies, and none of its values.
bool moves_only(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return op.hasTag(at::Tag::inplace_view) || name.find("resize") != std::string::npos ||
         name.starts_with("aten::set_") || name == "aten::record_stream";
}

std::optional<Edit> edit_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || op.hasKernelForDispatchKey(kKey) ||
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return std::nullopt;
  }
  if (schema.name().starts_with("aten::_foreach_")) return Edit::each;
  if (!schema.is_mutable()) {
    const auto* const listed =
        std::ranges::find(kReaders, schema.name(), &decltype(kReaders)::value_type::first);
    if (listed != kReaders.end()) return listed->second;
  }
  if (minds_scale(schema.name())) return Edit::write;
  if (std::ranges::none_of(schema.arguments(), is_written) || moves_only(op)) return std::nullopt;
  return op.hasTag(at::Tag::nondeterministic_seeded) ? Edit::overwrite : Edit::write;
}

void add_all(torch::Library& library) {
  add_unboxed<Edit::arithmetic, ops::add_Tensor, ops::add__Tensor, ops::sub_Tensor,
              ops::sub__Tensor, ops::mul_Tensor, ops::mul__Tensor, ops::div_Tensor,
              ops::div__Tensor, ops::neg, ops::abs, ops::sqrt, ops::rsqrt, ops::reciprocal,
              ops::pow_Tensor_Scalar, ops::lerp_Scalar, ops::lerp__Scalar, ops::lerp_Tensor,
              ops::lerp__Tensor, ops::addcmul, ops::addcmul_, ops::addcdiv, ops::addcdiv_,
              ops::maximum, ops::minimum, ops::relu, ops::where_self>(library);
  add_unboxed<Edit::product, ops::mm, ops::addmm, ops::bmm, ops::mv, ops::dot>(library);
  add_unboxed<Edit::overwrite, ops::zero_, ops::fill__Scalar>(library);
  add_unboxed<Edit::write, ops::relu_>(library);
  add_unboxed<Edit::join, ops::cat, ops::sum_dim_IntList, ops::mean_dim>(library);
  add_unboxed<Edit::look_up, ops::index_select>(library);
  add_unboxed<Edit::copy, ops::copy_>(library);
  add_unboxed<Edit::like, ops::zeros_like>(library);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (const std::optional<Edit> edit = op ? edit_of(*op) : std::nullopt) {
      auto kernel = std::make_unique<Boxed>(*edit, minds_scale(name.name));
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
  }
}

}  // namespace

void intercept_edits() {
  // Never destroyed: at exit the dispatcher may be gone already.
  [[maybe_unused]] static const torch::Library& library = []() -> torch::Library& {
    auto& all = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    add_all(all);
    return all;
  }();
}

}  // namespace mezzo
