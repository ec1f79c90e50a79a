#include "torch/buffer_backup.h"

#include <cmath>

#include "kernels/gradients.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// Most larger buffers are masks and tables, so one is copied only after it was seen to change.
constexpr int64_t kAlwaysCopied = 1 << 16;

bool is_finite(const at::Tensor& tensor) {
  if (!tensor.is_floating_point()) return true;
  if (!fits_span(tensor)) return tensor.isfinite().all().item<bool>();
  const kernels::ScaledGradient values = {.values = const_span(tensor)};
  return std::isfinite(kernels::scan_gradients(std::span(&values, 1), {}));
}

}  // namespace

void BufferBackup::show(std::uintptr_t module, const std::string& name, const at::Tensor& buffer) {
  if (!buffer.defined() || buffer.is_meta() || buffer.is_inference()) return;
  const bool statistic =
      name == "running_mean" || name == "running_var" || name == "num_batches_tracked";
  if (!statistic && (!buffer.is_floating_point() || buffer.layout() != at::kStrided)) return;
  const std::scoped_lock lock(mutex_);
  const auto [found, is_first] = entries_.try_emplace({module, name});
  auto& [place, entry] = *found;
  if (!is_first && (!entry.buffer.is_same(buffer) || entry.version != buffer._version())) {
    written_.insert(place);
  }
  if (is_first && (statistic || buffer.numel() <= kAlwaysCopied || written_.contains(place))) {
    entry.copy = buffer.detach().clone();
  }
  entry.buffer = buffer;
  entry.version = buffer._version();
  entry.statistic = statistic;
}

void BufferBackup::put_back(const Entry& entry, bool if_finite) {
  if (!entry.copy.defined() || entry.buffer.sizes() != entry.copy.sizes()) return;
  if (!if_finite && (is_finite(entry.buffer) || !is_finite(entry.copy))) return;
  // Through `data`, as the norms write too: another loss's graph may have saved the buffer.
  entry.buffer.variable_data().copy_(entry.copy);
}

void BufferBackup::roll_back() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [place, entry] : std::exchange(entries_, {})) put_back(entry, entry.statistic);
}

void BufferBackup::commit() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [place, entry] : std::exchange(entries_, {})) {
    // On another device each look would wait for it.
    if (entry.statistic && entry.buffer.is_cpu()) put_back(entry, /*if_finite=*/false);
  }
}

void BufferBackup::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace mezzo
