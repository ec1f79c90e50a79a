#include "torch/cast/operand_casts.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <optional>
#include <unordered_map>
#include <utility>

#include "torch/masters/storage.h"
#include "torch/routes/functions.h"

namespace mezzo {
namespace {

at::Tensor empty_copy(const at::Tensor& tensor, at::ScalarType type) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().dtype(type));
}

// See Note [Shared casts].
class SharedCopies {
 public:
  static SharedCopies& of_this_thread() {
    thread_local SharedCopies copies;
    return copies;
  }

  // Where to cast `tensor` to.
  at::Tensor destination(const at::Tensor& tensor, at::ScalarType type) {
    sweep();
    Key key = {.source = tensor.storage().unsafeGetStorageImpl(),
               .version = tensor._version(),
               .size = tensor.numel(),
               .type = type,
               .stream = current_stream(tensor.device()).id()};
    if (tensor.is_cuda()) gpu_ = tensor.device();
    const auto found = by_source_.find(tensor.const_data_ptr());
    if (found != by_source_.end() && !found->second.copy.expired()) {
      // A graph must not write to memory that it does not own. Only a second use pays for asking.
      key.captured = is_capturing(tensor.device());
      if (c10::Storage earlier(found->second.copy.lock()); earlier && found->second.key == key) {
        return placed_in(std::move(earlier), type, tensor, 0);
      }
    }
    at::Tensor copy = empty_copy(tensor, type);
    by_source_.insert_or_assign(tensor.const_data_ptr(),
                                Entry{.key = key,
                                      .source = tensor.storage().getWeakStorageImpl(),
                                      .copy = copy.storage().getWeakStorageImpl()});
    return copy;
  }

  void forget_if_capturing() {
    const std::optional<at::Device> gpu = std::exchange(gpu_, std::nullopt);
    if (gpu && is_capturing(*gpu)) by_source_.clear();
  }

 private:
  // Not a weak tensor, which would make `torch.utils.swap_tensors` refuse the weight.
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  // Two uses share a copy only if they agree in all of this.
  struct Key {
    const void* source = nullptr;
    int64_t version = 0;
    int64_t size = 0;
    at::ScalarType type = at::kFloat;
    c10::StreamId stream = 0;
    bool captured = false;

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key;
    WeakStorage source;  // Keeps a new storage from getting the same address.
    WeakStorage copy;
  };

  void sweep() {
    if (by_source_.size() <= sweep_at_) return;
    std::erase_if(by_source_, [](const auto& entry) { return entry.second.copy.expired(); });
    sweep_at_ = (2 * by_source_.size()) + 64;
  }

  std::unordered_map<const void*, Entry> by_source_;
  size_t sweep_at_ = 0;
  std::optional<at::Device> gpu_;  // The last one that this region has used.
};

// torch 2.11 holds its nodes in a shared_ptr, and later versions in an intrusive_ptr.
template <class Node, class Pointer = decltype(torch::autograd::Edge::function)>
auto make_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>();
  } else {
    return c10::make_intrusive<Node>();
  }
}

bool fits_conversion(const at::Tensor& tensor) {
  return allows_functions(tensor) && fits_jobs(tensor);
}

}  // namespace

// With torch's own node for a copy, which costs a fraction of a custom function.
void record_copy(const at::Tensor& from, const at::Tensor& to) {
  if (!records_gradient(from)) return;
  const auto node = make_node<torch::autograd::CopyBackwards>();
  node->set_next_edges({{}, torch::autograd::impl::gradient_edge(from)});
  node->src_options = from.options();
  torch::autograd::set_history(to, node);
}

void OperandCasts::queue(const at::Tensor& from, const at::Tensor& to) {
  const kernels::ConstSpan source = const_span(from);
  const kernels::Span target = {
      .data = to.mutable_data_ptr(), .size = source.size, .dtype = dtype_of(to)};
  conversions_.add(from.device(), {.from = source, .to = target}, {from});
}

at::Tensor OperandCasts::add(const at::Tensor& tensor) {
  // The kernel would not read a master.
  if (!fits_conversion(tensor) || (type_ == at::kFloat && has_master(tensor)))
    return tensor.to(type_);
  const bool shares = is_16_bit(type_) && autograd_records() && !tensor.is_inference();
  at::Tensor copy = shares ? SharedCopies::of_this_thread().destination(tensor, type_)
                           : empty_copy(tensor, type_);
  queue(tensor, copy);
  record_copy(tensor, copy);
  return copy;
}

void OperandCasts::add_if_flat(c10::IValue& argument) {
  if (!argument.isTensorList() || argument.toListRef().size() < 2) return;
  const at::Tensor first = argument.toListRef()[0].toTensor();
  size_t used = 0;
  bool is_flat = first.scalar_type() != type_;
  for_each_tensor(argument, [&](const at::Tensor& tensor) {
    is_flat = is_flat && fits_conversion(tensor) && tensor.is_alias_of(first) &&
              tensor.scalar_type() == first.scalar_type();
    used += is_flat ? tensor.nbytes() : 0;
  });
  // The gaps are part of it, since cuDNN reads biases there. A far larger block is someone else's.
  if (!is_flat || first.storage().nbytes() > 2 * used) return;
  const at::Tensor block =
      at::empty(static_cast<int64_t>(first.storage().nbytes()) / first.element_size(),
                first.options().dtype(type_));
  queue(placed_in(first.storage(), first.scalar_type(), block, 0), block);
  map_tensors(argument, [&](const at::Tensor& tensor) {
    at::Tensor copy = placed_in(block.storage(), type_, tensor, tensor.storage_offset());
    record_copy(tensor, copy);
    return copy;
  });
}

void forget_captured_casts() { SharedCopies::of_this_thread().forget_if_capturing(); }

}  // namespace mezzo
