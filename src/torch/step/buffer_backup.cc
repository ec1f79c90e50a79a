#include "torch/step/buffer_backup.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <ranges>

#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// Most larger buffers are masks and tables, so one is copied only after it was seen to change.
constexpr int64_t kAlwaysCopied = 1 << 16;

bool is_backed_up(const BufferBackup::Buffer& buffer) {
  const at::Tensor& tensor = buffer.tensor;
  if (!tensor.defined() || tensor.is_meta() || tensor.is_inference()) return false;
  // The 8-bit floats hold quantized constants, and have no `isfinite`.
  const bool is_float = tensor.is_floating_point() && tensor.element_size() > 1;
  return is_statistic(buffer.name) || (is_float && tensor.layout() == at::kStrided);
}

std::uint64_t exponent_bits(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return 0x7C00;
    case at::kBFloat16:
      return 0x7F80;
    case at::kFloat:
      return 0x7F80'0000;
    case at::kDouble:
      return 0x7FF0'0000'0000'0000;
    default:
      return 0;
  }
}

}  // namespace

bool is_statistic(const std::string& name) {
  return name == "running_mean" || name == "running_var" || name == "num_batches_tracked";
}

void BufferBackup::Entry::make_room(bool capturing) {
  const bool counts = buffer.is_cuda() && is_plain(buffer);
  if (copy.defined() && copy.scalar_type() == buffer.scalar_type() &&
      copy.device() == buffer.device() && copy.sizes() == buffer.sizes() &&
      (passes.defined() || !counts)) {
    return;
  }
  if (capturing) refuse_capture_without_warm_up();
  copy = at::empty_like(buffer);
  passes = counts ? buffer.new_zeros({}, at::kInt) : at::Tensor();
  captured = false;
}

std::optional<kernels::BufferAndCopy> BufferBackup::Entry::for_kernels() const {
  const bool is_number = exponent_bits(buffer.scalar_type()) != 0 || buffer.dtype() == at::kLong;
  if (!is_number || !is_plain(buffer) || !buffer.is_non_overlapping_and_dense() ||
      buffer.scalar_type() != copy.scalar_type() || !same_layout(buffer, copy) ||
      !has_kernels(buffer.device())) {
    return std::nullopt;
  }
  // Autograd does not hear of the write, as with the norms: another loss may have saved the buffer.
  return {{.buffer = buffer.data_ptr(),
           .copy = copy.data_ptr(),
           .size = static_cast<size_t>(buffer.numel()),
           .width = static_cast<size_t>(buffer.element_size()),
           .passes = captured ? passes.const_data_ptr<std::int32_t>() : nullptr}};
}

// What `kernels::Rollback` does.
void BufferBackup::Entry::roll_back_by_ops(const at::Tensor& skipped) const {
  if (buffer.sizes() != copy.sizes()) return;
  const at::Tensor data = buffer.variable_data();
  const at::Tensor old = copy.to(data.device(), data.scalar_type());
  const auto is_finite = [&](const at::Tensor& values) {
    return (statistic ? values.isfinite() : values.lt(INFINITY)).all();
  };
  const at::Tensor spoilt = ~is_finite(data) & is_finite(old);
  const at::Tensor there = skipped.is_cpu() ? skipped : skipped.to(data.device());
  at::Tensor returns = statistic ? spoilt | there : spoilt & there;
  if (captured) returns = returns & passes.ne(0);
  data.copy_(at::where(returns, old, data));
}

void BufferBackup::snapshot(std::span<const Buffer> buffers) {
  if (buffers.empty()) return;
  const Bookkeeping guard;
  const auto on_gpu = std::ranges::find_if(buffers, [](const Buffer& buffer) {
    return buffer.tensor.defined() && buffer.tensor.is_cuda() && is_plain(buffer.tensor);
  });
  const bool capturing = on_gpu != buffers.end() && is_capturing(on_gpu->tensor.device());
  JobQueue<kernels::Backup> backups;
  std::vector<Entry*> copied;
  std::vector<at::Tensor> counts;
  const std::scoped_lock lock(mutex_);
  for (const Buffer& buffer : buffers | std::views::filter(is_backed_up)) {
    const at::Tensor& tensor = buffer.tensor;
    Entry& entry = entries_[{buffer.module, buffer.name}];
    const bool is_first = !std::exchange(entry.seen, true);
    entry.written |=
        !is_first && (!entry.buffer.is_same(tensor) || entry.version != tensor._version());
    entry.buffer = tensor;
    entry.version = tensor._version();
    entry.statistic = is_statistic(buffer.name);
    const bool captures = capturing && tensor.is_cuda();
    const bool is_due = entry.written && (!captures || entry.copy.defined());
    const bool may_change = entry.statistic || tensor.numel() <= kAlwaysCopied || is_due;
    if (!may_change || (!is_first && !captures)) continue;
    entry.make_room(captures);
    entry.captured |= captures;
    if (const auto pair = entry.for_kernels()) {
      backups.add(tensor.device(), {*pair});
    } else {
      entry.copy.copy_(entry.captured ? at::where(entry.passes.eq(0), tensor, entry.copy) : tensor);
    }
    copied.push_back(&entry);
    if (entry.captured) counts.push_back(entry.passes);
  }
  backups.run();
  for (Entry* entry : copied) entry->copied = true;
  if (!counts.empty()) at::_foreach_add_(counts, 1);
}

void BufferBackup::end_step(bool skipped, const at::Tensor& clip) {
  const Bookkeeping guard;
  JobQueue<kernels::Rollback> rollbacks;
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : entries_ | std::views::values) {
    const bool may_return = entry.statistic || skipped || clip.defined();
    if (!(entry.copied || entry.captured) || !may_return) continue;
    const auto pair = entry.for_kernels();
    if (!pair || (clip.defined() && clip.device() != entry.buffer.device())) {
      entry.roll_back_by_ops(clip.defined() ? clip.lt(0) : at::scalar_tensor(skipped, at::kBool));
      continue;
    }
    rollbacks.add(entry.buffer.device(),
                  {.pair = *pair,
                   .exponent = exponent_bits(entry.buffer.scalar_type()),
                   .statistic = entry.statistic,
                   .skipped = skipped,
                   .clip = clip.defined() ? clip.const_data_ptr<float>() : nullptr});
  }
  rollbacks.run();
  start_anew();
}

void BufferBackup::start_anew() {
  std::vector<at::Tensor> counts;
  for (Entry& entry : entries_ | std::views::values) {
    entry.seen = entry.copied = false;
    if (entry.captured) {
      counts.push_back(entry.passes);
    } else {
      entry.buffer.reset();
    }
  }
  if (!counts.empty()) at::_foreach_zero_(counts);
}

void BufferBackup::clear() {
  const std::scoped_lock lock(mutex_);
  start_anew();
}

void BufferBackup::follow(const Buffer& moved) {
  const Bookkeeping guard;
  const std::scoped_lock lock(mutex_);
  auto found = entries_.extract({moved.module, moved.name});
  if (!found || !is_backed_up(moved)) return;
  Entry& entry = found.mapped();
  if (!entry.copied && !entry.captured) return;
  // A graph that has not been replayed in this step has left an older copy.
  if (entry.captured) entry.copy = at::where(entry.passes.ne(0), entry.copy, entry.buffer);
  entry.copy = entry.copy.to(moved.tensor.device(), moved.tensor.scalar_type());
  entry.buffer = moved.tensor;
  entry.version = moved.tensor._version();
  entry.passes.reset();
  entry.seen = entry.copied = true;
  entry.captured = false;
  entries_.insert(std::move(found));
}

}  // namespace mezzo
