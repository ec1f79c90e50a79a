#include "torch/masters/storage.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>
#include <unordered_map>
#include <vector>

#include "core/formats.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// A stretch of memory that has masters. One block may hold a whole file of weights, of which only a
// few are trained.
struct Stretch {
  Extent extent;
  at::Tensor storage;  // Flat, or undefined.
  bool awaits_weights = false;
};

using Stretches = std::map<std::int64_t, Stretch>;  // By their ends. No two overlap.

}  // namespace

struct MasterClaim::Block {
  c10::weak_intrusive_ptr<c10::StorageImpl> memory;
  at::ScalarType type;
  Stretches stretches;
  int claims = 0;
};

namespace {

using Block = MasterClaim::Block;

// No tensor is made or freed under the lock, because that may wait for Python.
struct Registry {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Block>> blocks;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Block>> unclaimed;
  std::size_t sweep_at = 0;
  std::size_t bytes_since_sweep = 0;
};

Registry& registry() {
  static Registry& all = *new Registry;  // Never destroyed: at exit, Python may be gone.
  return all;
}

const c10::StorageImpl* key_of(const Block& block) { return block.memory._unsafe_get_target(); }

Extent extent_of(at::IntArrayRef sizes, at::IntArrayRef strides, std::int64_t offset) {
  Extent extent = {.begin = offset, .end = offset + 1};
  for (size_t d = 0; d < sizes.size(); ++d) extent.end += (sizes[d] - 1) * strides[d];
  return extent;
}

auto overlapping(Stretches& stretches, Extent extent) {
  const auto first = stretches.upper_bound(extent.begin);
  const auto is_behind = [&](const auto& each) { return each.second.extent.begin >= extent.end; };
  return std::ranges::subrange(first, std::find_if(first, stretches.end(), is_behind)) |
         std::views::values;
}

std::vector<Stretch> copy_overlapping(Block& block, Extent extent) {
  const std::scoped_lock lock(registry().mutex);
  auto found = overlapping(block.stretches, extent);
  return {found.begin(), found.end()};
}

void replace_overlapping(Block& block, Stretch stretch) {
  std::vector<Stretches::node_type> old;
  const std::scoped_lock lock(registry().mutex);
  auto next = block.stretches.upper_bound(stretch.extent.begin);
  while (next != block.stretches.end() && next->second.extent.begin < stretch.extent.end) {
    old.push_back(block.stretches.extract(next++));
  }
  const std::int64_t end = stretch.extent.end;
  block.stretches.emplace(end, std::move(stretch));
}

std::shared_ptr<Block> find_block(const c10::Storage& memory) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().blocks.find(memory.unsafeGetStorageImpl());
  return found == registry().blocks.end() ? nullptr : found->second;
}

std::shared_ptr<Block> find_block(const at::Tensor& tensor) {
  if (!may_have_master(tensor) || !can_have_master(tensor)) return nullptr;
  const std::shared_ptr<Block> block = find_block(tensor.storage());
  return block && block->type == tensor.scalar_type() ? block : nullptr;
}

// A sweep looks at every unclaimed block, so it waits for as many new ones, or for much memory.
void sweep_if_due(std::size_t new_bytes) {
  {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    all.bytes_since_sweep += new_bytes;
    if (all.unclaimed.size() < all.sweep_at && all.bytes_since_sweep < (1 << 20)) return;
  }
  sweep_masters();
}

std::shared_ptr<Block> make_block(const at::Tensor& tensor) {
  if (std::shared_ptr<Block> block = find_block(tensor)) return block;
  sweep_if_due(0);
  auto block = std::make_shared<Block>(tensor.storage().getWeakStorageImpl(), tensor.scalar_type());
  std::shared_ptr<Block> old;  // Of memory that is now read as another type.
  const std::scoped_lock lock(registry().mutex);
  std::shared_ptr<Block>& known = registry().blocks[key_of(*block)];
  if (known && known->type == block->type) return known;  // Another thread was quicker.
  old = std::exchange(known, block);
  registry().unclaimed[key_of(*block)] = block;
  return block;
}

// Zeros stand for "the weight itself" in both formats.
at::Tensor new_storage(Extent extent, at::ScalarType type, at::Device device) {
  const std::int64_t size = extent.end - extent.begin;
  sweep_if_due(size * c10::elementSize(master_storage_type(type)));
  return at::zeros({size}, at::dtype(master_storage_type(type)).device(device));
}

// One stretch that holds all of `extent`. It has storage if a part had, or if `device` is given.
Stretch join_stretches(Block& block, Extent extent, std::optional<at::Device> device = {}) {
  const std::vector<Stretch> parts = copy_overlapping(block, extent);
  if (parts.size() == 1 && parts[0].extent.begin <= extent.begin &&
      parts[0].extent.end >= extent.end && (parts[0].storage.defined() || !device)) {
    return parts[0];
  }
  Stretch whole = {.extent = extent};
  for (const Stretch& part : parts) {
    whole.extent = {.begin = std::min(whole.extent.begin, part.extent.begin),
                    .end = std::max(whole.extent.end, part.extent.end)};
    whole.awaits_weights |= part.awaits_weights;
    if (part.storage.defined()) device = part.storage.device();
  }
  const Bookkeeping guard;
  if (device) whole.storage = new_storage(whole.extent, block.type, *device);
  for (const Stretch& part : parts) {
    if (!part.storage.defined()) continue;
    whole.storage.narrow(0, part.extent.begin - whole.extent.begin, part.storage.numel())
        .copy_(part.storage);
  }
  replace_overlapping(block, whole);
  return whole;
}

// It is no view as far as autograd knows, and so never hands the flat tensor to Python.
at::Tensor place_in(const Stretch& stretch, at::IntArrayRef sizes, at::IntArrayRef strides,
                    std::int64_t offset) {
  const at::Tensor& flat = stretch.storage;
  if (!flat.defined()) return {};
  const c10::InferenceMode normal(false);
  return placed_in(flat.storage(), flat.scalar_type(), flat, sizes, strides,
                   flat.storage_offset() + offset - stretch.extent.begin);
}

at::Tensor place_like(const at::Tensor& tensor, const Stretch& stretch) {
  return place_in(stretch, tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

}  // namespace

Extent extent_of(const at::Tensor& tensor) {
  return extent_of(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

bool can_have_master(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  return is_16_bit(tensor.scalar_type()) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_meta() && !tensor.key_set().has_any(kWrappers) &&
         tensor.has_storage() && tensor.numel() > 0;
}

bool has_master(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = find_block(tensor);
  if (!block) return false;
  const std::scoped_lock lock(registry().mutex);
  return !overlapping(block->stretches, extent_of(tensor)).empty();
}

bool is_claimed(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = find_block(tensor);
  const std::scoped_lock lock(registry().mutex);
  return block && block->claims > 0;
}

void give_master(const at::Tensor& tensor) {
  join_stretches(*make_block(tensor), extent_of(tensor));
}

at::ScalarType type_with_masters(const c10::Storage& memory) {
  const std::shared_ptr<Block> block = find_block(memory);
  return block ? block->type : at::ScalarType::Undefined;
}

at::ScalarType master_storage_type(at::ScalarType type) {
  const Dtype dtype = find_dtype(type).value_or(Dtype::fp32);
  return traits_of(dtype).master == MasterKind::fp32_copy ? at::kFloat : at::kShort;
}

at::Tensor master_storage(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = find_block(tensor);
  const auto has_storage = [](const Stretch& stretch) { return stretch.storage.defined(); };
  if (!block || std::ranges::none_of(copy_overlapping(*block, extent_of(tensor)), has_storage)) {
    return {};
  }
  return place_like(tensor, join_stretches(*block, extent_of(tensor)));
}

at::Tensor make_master_storage(const at::Tensor& tensor) {
  return place_like(tensor,
                    join_stretches(*make_block(tensor), extent_of(tensor), tensor.device()));
}

void adopt_master_storage(const at::Tensor& tensor, const at::Tensor& storage) {
  const std::shared_ptr<Block> block = make_block(tensor);
  const Stretch own = {.extent = extent_of(tensor), .storage = storage};
  const Extent around = join_stretches(*block, own.extent).extent;
  if (!same_layout(tensor, storage) || around.end - around.begin != tensor.numel()) {
    const Bookkeeping guard;
    make_master_storage(tensor).copy_(storage);
    return;
  }
  replace_overlapping(
      *block, {.extent = around, .storage = place_in(own, {tensor.numel()}, {1}, around.begin)});
}

void drop_master_storage(const at::Tensor& tensor) {
  const at::Tensor storage = master_storage(tensor);
  if (!storage.defined()) return;
  const std::shared_ptr<Block> block = find_block(tensor);
  if (const Extent around = join_stretches(*block, extent_of(tensor)).extent;
      around.end - around.begin == tensor.numel()) {
    replace_overlapping(*block, {.extent = around});
  } else {
    const Bookkeeping guard;
    storage.zero_();
  }
}

void unshare_master_storage(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = find_block(tensor);
  if (!block) return;
  for (Stretch stretch : copy_overlapping(*block, extent_of(tensor))) {
    if (!stretch.storage.defined() || stretch.storage.storage().use_count() == 1) continue;
    const Bookkeeping guard;
    stretch.storage = stretch.storage.clone();
    replace_overlapping(*block, stretch);
  }
}

bool set_awaits_weights(const at::Tensor& tensor, bool awaits) {
  const std::shared_ptr<Block> block = find_block(tensor);
  if (!block) return false;
  const std::scoped_lock lock(registry().mutex);
  bool before = false;
  for (Stretch& stretch : overlapping(block->stretches, extent_of(tensor))) {
    before |= std::exchange(stretch.awaits_weights, awaits);
  }
  return before;
}

void sweep_masters() {
  std::vector<std::shared_ptr<Block>> gone;
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  for (const std::shared_ptr<Block>& block : all.unclaimed | std::views::values) {
    if (block->memory.expired()) gone.push_back(block);
  }
  for (const std::shared_ptr<Block>& block : gone) {
    all.blocks.erase(key_of(*block));
    all.unclaimed.erase(key_of(*block));
  }
  all.sweep_at = (2 * all.unclaimed.size()) + 64;
  all.bytes_since_sweep = 0;
}

MasterClaim::~MasterClaim() {
  if (!block_) return;
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().blocks.find(key_of(*block_));
  if (--block_->claims == 0 && found != registry().blocks.end() && found->second == block_) {
    registry().blocks.erase(found);
  }
}

void MasterClaim::release() {
  const std::shared_ptr<Block> block = std::exchange(block_, nullptr);
  if (!block) return;
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().blocks.find(key_of(*block));
  if (--block->claims > 0 || found == registry().blocks.end() || found->second != block) return;
  if (block->memory.expired()) {
    registry().blocks.erase(found);
  } else {
    registry().unclaimed.insert(*found);
  }
}

void MasterClaim::follow(const at::Tensor& weight) {
  if (!can_have_master(weight)) {
    release();
    return;
  }
  if (block_ && key_of(*block_) == weight.storage().unsafeGetStorageImpl() &&
      block_->type == weight.scalar_type() && weight.storage_offset() == offset_ &&
      weight.sizes().equals(sizes_) && weight.strides().equals(strides_)) {
    return;
  }
  give_master(weight);
  release();
  block_ = make_block(weight);
  sizes_.assign(weight.sizes().begin(), weight.sizes().end());
  strides_.assign(weight.strides().begin(), weight.strides().end());
  offset_ = weight.storage_offset();
  const std::scoped_lock lock(registry().mutex);
  ++block_->claims;
  registry().unclaimed.erase(key_of(*block_));
}

void* MasterClaim::storage_data() const {
  if (!block_) return nullptr;
  const std::scoped_lock lock(registry().mutex);
  Stretch& stretch = block_->stretches.upper_bound(offset_)->second;
  if (!stretch.storage.defined()) return nullptr;
  stretch.awaits_weights = false;
  return static_cast<char*>(stretch.storage.mutable_data_ptr()) +
         ((offset_ - stretch.extent.begin) * stretch.storage.element_size());
}

}  // namespace mezzo
