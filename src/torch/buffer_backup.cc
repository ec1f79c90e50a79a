#include "torch/buffer_backup.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>
#include <ranges>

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
  // The 8-bit floats hold quantized constants, and have no `isfinite`.
  const bool is_float = buffer.is_floating_point() && buffer.element_size() > 1;
  if (!statistic && (!is_float || buffer.layout() != at::kStrided)) return;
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

bool BufferBackup::can_conclude_on(at::Device device) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(entries_ | std::views::values, [&](const Entry& entry) {
    const auto& [buffer, version, copy, statistic] = entry;
    return !copy.defined() ||
           (is_plain(buffer) && buffer.is_non_overlapping_and_dense() &&
            buffer.device() == device && copy.device() == device &&
            buffer.sizes() == copy.sizes() && buffer.scalar_type() == copy.scalar_type());
  });
}

void BufferBackup::conclude(const at::Tensor& finite) {
  const NoAutocast no_autocast;
  const std::scoped_lock lock(mutex_);
  for (const auto& [place, entry] : std::exchange(entries_, {})) {
    if (!entry.copy.defined()) continue;
    at::Tensor buffer = entry.buffer.variable_data();
    const auto is_sound = [&] { return buffer.isfinite().all() | ~entry.copy.isfinite().all(); };
    at::Tensor stays = entry.statistic ? finite : finite | is_sound();
    if (entry.statistic && buffer.is_cpu()) stays = stays & is_sound();
    at::where_out(buffer, stays, buffer, entry.copy);
  }
}

void BufferBackup::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace mezzo
