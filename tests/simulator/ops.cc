// Runs ATen's ops for the simulated device on the CPU's kernels.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <span>

#include "device.h"
#include "torch/cast/call.h"

namespace mezzo::simulator {
namespace {

using Names = std::initializer_list<std::string_view>;

// These have no kernel of the CPU's own, but are one launch or choose their code by the device.
const Names kAlsoKernels = {"copy_", "convolution", "convolution_backward"};
const Names kNoLaunch = {"empty", "empty_strided", "_efficientzerotensor", "_local_scalar_dense"};
// These only change or compare the places of tensors, whatever their device.
const Names kOnMetadata = {"resize_", "set_", "is_set_to"};
// The host needs the result, or its size.
const Names kWaiting = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "_unique2", "bincount"};
const Names kIndexing = {"index", "_index_put_impl_"};
// The CPU's kernels take fp32 weights beside 16-bit data, and CUDA's do not.
const Names kNormsOfOneType = {"native_layer_norm", "native_layer_norm_backward",
                               "native_group_norm", "native_group_norm_backward"};

bool contains(Names names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::set<std::pair<std::string, at::ScalarType>>& refused() {
  static std::set<std::pair<std::string, at::ScalarType>> kernels;
  return kernels;
}

struct DeviceAllocator final : c10::Allocator {
  static DeviceAllocator* instance() {
    static DeviceAllocator allocator;
    return &allocator;
  }
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device({c10::kCUDA, 0});
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Changes a tensor's device, and leaves its memory where it is.
struct Relabel : c10::TensorImpl {
  static void to(c10::Device device, const at::Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    impl->*(&Relabel::device_opt_) = device;
    impl->_change_backend_component_keys(device);
    if (!tensor.has_storage()) return;
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
    storage->set_allocator(device.is_cpu() ? c10::GetDefaultCPUAllocator()
                                           : DeviceAllocator::instance());
  }
};

// A tensor for the CPU in the same memory. Other threads may be reading the original meanwhile.
at::Tensor host_alias(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr memory(
      const_cast<void*>(storage.data()), new c10::Storage(storage),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op)
      : op_(op), name_(op.schema().name().substr(std::strlen("aten::"))) {
    const auto is_view = [](const c10::Argument& result) {
      return result.alias_info() != nullptr && !result.alias_info()->isWrite();
    };
    on_metadata_ =
        contains(kOnMetadata, name_) || std::ranges::any_of(op.schema().returns(), is_view);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
    if (on_metadata_) {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      return;
    }
    const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
    const std::vector<at::Tensor> inputs = tensors_in(arguments);
    require_supported(arguments, inputs);
    if (waits(arguments, inputs)) wait(name_);
    if (name_ == "copy_" && inputs[0].is_cpu() && arguments[2].toBool() && !is_capturing()) {
      note_launch([&] { return describe(inputs, {}); });
      defer([to = host_alias(inputs[0]), from = host_alias(inputs[1]).clone()] { to.copy_(from); });
      stack->resize(stack->size() - 2);
      return;
    }
    is_capturing() ? capture(*stack, inputs) : run(*stack);
    if (contains(kNoLaunch, name_)) return;
    note_launch([&] { return describe(inputs, results_on(*stack)); });
  }

 private:
  void require_supported(std::span<const c10::IValue> arguments,
                         const std::vector<at::Tensor>& inputs) const {
    for (const at::Tensor& tensor : inputs) {
      const bool may_be_on_host = tensor.dim() == 0 || name_ == "copy_" ||
                                  (contains(kIndexing, name_) && !tensor.is_floating_point());
      TORCH_CHECK(tensor.is_cuda() || may_be_on_host,
                  "simulated CUDA: expected all tensors to be on the same device, in ", name_);
      TORCH_CHECK(!is_16_bit(tensor) || !refused().contains({name_, tensor.scalar_type()}),
                  "simulated CUDA: ", name_, " is not implemented for ", tensor.scalar_type());
    }
    if (!contains(kNormsOfOneType, name_)) return;
    const c10::IValue& weight = arguments[op_.schema().argumentIndexWithName("weight").value_or(0)];
    for_each_tensor(weight, [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.scalar_type() == inputs[0].scalar_type(), "simulated CUDA: ", name_,
                  " needs its weight in the type of its input");
    });
  }

  static bool is_16_bit(const at::Tensor& tensor) {
    return at::isReducedFloatingType(tensor.scalar_type());
  }

  [[nodiscard]] bool waits(std::span<const c10::IValue> arguments,
                           const std::vector<at::Tensor>& inputs) const {
    if (name_ == "copy_") return inputs[0].device() != inputs[1].device() && !arguments[2].toBool();
    if (!contains(kIndexing, name_)) return contains(kWaiting, name_);
    return std::ranges::any_of(tensors_in(arguments.subspan(1, 1)), [](const at::Tensor& index) {
      return index.scalar_type() == at::kBool || index.is_cpu();
    });
  }

  [[nodiscard]] std::vector<at::Tensor> results_on(const c10::Stack& stack) const {
    return tensors_in(std::span(stack).last(op_.schema().returns().size()));
  }

  // A tensor that is written may also be resized, so it goes to the CPU itself.
  void run(c10::Stack& stack) const {
    const std::vector<c10::Argument>& schema = op_.schema().arguments();
    const std::span<c10::IValue> arguments = std::span(stack).last(schema.size());
    std::vector<at::Tensor> written;
    std::vector<at::Tensor> from_host;
    for (size_t i = 0; i < schema.size(); ++i) {
      const bool writes = schema[i].alias_info() != nullptr && schema[i].alias_info()->isWrite();
      if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
      map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (!tensor.is_cuda()) return from_host.emplace_back(tensor);
        return writes ? written.emplace_back(tensor) : host_alias(tensor);
      });
    }
    for (const at::Tensor& tensor : written) Relabel::to(c10::kCPU, tensor);
    const auto put_back = c10::make_scope_exit([&] {
      for (const at::Tensor& tensor : written) Relabel::to({c10::kCUDA, 0}, tensor);
    });
    run_on_cpu(op_, stack);
    for (const at::Tensor& result : results_on(stack)) {
      const auto is_it = [&](const at::Tensor& tensor) { return tensor.is_same(result); };
      if (std::ranges::none_of(from_host, is_it)) Relabel::to({c10::kCUDA, 0}, result);
    }
  }

  // A captured op changes nothing yet. It runs for the shapes of its results, and is undone.
  void capture(c10::Stack& stack, const std::vector<at::Tensor>& inputs) const {
    c10::Stack arguments(stack.end() - std::ssize(op_.schema().arguments()), stack.end());
    std::vector<std::string> contents;
    contents.reserve(inputs.size());
    for (const at::Tensor& tensor : inputs) {
      contents.emplace_back(static_cast<const char*>(tensor.storage().data()),
                            tensor.storage().nbytes());
    }
    run(stack);
    for (size_t i = 0; i < inputs.size(); ++i) {
      std::ranges::copy(contents[i], static_cast<char*>(inputs[i].storage().mutable_data()));
    }
    for (c10::IValue& argument : arguments) {
      if (argument.isDevice()) argument = c10::Device(c10::kCPU);
      map_tensors(argument, [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        // A number on the host becomes an argument of the launch. Only a copy reads it again.
        return tensor.is_cuda() || name_ == "copy_" ? host_alias(tensor) : tensor.clone();
      });
    }
    std::vector<at::Tensor> places = results_on(stack);
    std::ranges::transform(places, places.begin(), host_alias);
    record([this, arguments, places] {
      if (contains(kNoLaunch, name_)) return;
      c10::Stack again = arguments;
      run_on_cpu(op_, again);
      const std::vector<at::Tensor> results = results_on(again);
      for (size_t i = 0; i < results.size(); ++i) {
        if (results[i].data_ptr() != places[i].data_ptr()) places[i].copy_(results[i]);
      }
    });
  }

  // The name, the bytes that it moves, and the types of its inputs.
  [[nodiscard]] std::string describe(const std::vector<at::Tensor>& inputs,
                                     const std::vector<at::Tensor>& results) const {
    size_t bytes = 0;
    std::string types;
    for (const at::Tensor& tensor : inputs) {
      bytes += tensor.nbytes();
      types += c10::str(" ", c10::getDtypeNames(tensor.scalar_type()).first);
    }
    for (const at::Tensor& tensor : results) bytes += name_ == "copy_" ? 0 : tensor.nbytes();
    return c10::str(name_, " ", bytes, types);
  }

  c10::OperatorHandle op_;
  std::string name_;
  bool on_metadata_;
};

// Returns the names of the kernels.
std::vector<std::string> install() {
  c10::SetAllocator(c10::kCUDA, DeviceAllocator::instance());
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<std::string> names;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    const std::string bare = name.name.substr(std::strlen("aten::"));
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !contains(kAlsoKernels, bare) &&
        !bare.starts_with("_foreach_")) {
      continue;
    }
    handles.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA,
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)), std::nullopt,
        nullptr, "simulated"));
    names.push_back(bare);
  }
  return names;
}

}  // namespace
}  // namespace mezzo::simulator

// NOLINTNEXTLINE: torch's macro.
TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("install", &mezzo::simulator::install);
  library.def("refuse", [](const std::string& kernel, at::ScalarType type) {
    mezzo::simulator::refused().emplace(kernel, type);
  });
}
