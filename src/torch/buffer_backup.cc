#include "torch/buffer_backup.h"

#include "torch/tensors.h"

namespace mezzo {
namespace {

// Larger buffers are masks and tables, which are not worth a copy in every step.
constexpr int64_t kLargestOtherBuffer = 1 << 16;

bool is_finite(const at::Tensor& tensor) { return tensor.isfinite().all().item<bool>(); }

}  // namespace

void BufferBackup::remember(std::string_view name, const at::Tensor& buffer) {
  if (!buffer.defined() || buffer.is_meta() || buffer.is_inference()) return;
  const bool statistic =
      name == "running_mean" || name == "running_var" || name == "num_batches_tracked";
  const bool may_overflow = find_dtype(buffer.scalar_type()) && buffer.layout() == at::kStrided &&
                            buffer.numel() <= kLargestOtherBuffer;
  if (!statistic && !may_overflow) return;
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[buffer.unsafeGetTensorImpl()];
  if (entry.copy.defined()) return;
  entry = {.buffer = buffer, .copy = buffer.detach().clone(), .statistic = statistic};
}

void BufferBackup::roll_back() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (entry.buffer.sizes() != entry.copy.sizes()) continue;
    if (entry.statistic || (!is_finite(entry.buffer) && is_finite(entry.copy))) {
      // Through `data`, as the norms write too: another loss's graph may have saved the buffer.
      entry.buffer.variable_data().copy_(entry.copy);
    }
  }
  entries_.clear();
}

void BufferBackup::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace mezzo
