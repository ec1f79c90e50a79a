#include "kernels/step/update.h"

#include <hwy/cache_control.h>

#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step/update.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/update-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// These loops work on local copies, because a vector store may alias anything that
// lives in memory.
template <class Storage, class Gradient, class MomentFormat>
HWY_NOINLINE HWY_FLATTEN void update_vectors(const auto c, const Operands& given,
                                             const Chunk& chunk) {
  const Operands operands = given;
  for_each_vector(chunk.begin, chunk.end, [=](auto at) HWY_ATTR {
    update_vector<Storage, Gradient, MomentFormat>(c, operands, at);
  });
}

// Asks for the block that begins at `first`. A CPU's own prefetching falls behind, because each
// block reads in one burst and then only computes.
template <class Storage>
HWY_INLINE void prefetch_block(const Operands& operands, size_t first) {
  const auto prefetch = [first](const void* array, size_t width) {
    for (size_t offset = 0; offset < kCodesPerScale * width; offset += 64) {
      hwy::Prefetch(static_cast<const char*>(array) + (first * width) + offset);
    }
  };
  prefetch(operands.weights.visible.data, sizeof(typename Storage::Visible::Element));
  prefetch(operands.weights.master, Storage::kMasterBytes);
  prefetch(operands.gradient, operands.gradient_type == Dtype::fp32 ? 4 : 2);
  if (operands.scales[0] != nullptr) prefetch(operands.moments[0], 1);
  if (operands.scales[1] != nullptr) prefetch(operands.moments[1], 1);
}

// A few blocks take each half of their update together, so that their latencies overlap.
template <class Rule>
using Group = std::array<PendingMoments<Rule, Alone>, 4>;

template <class Rule>
HWY_NOINLINE HWY_FLATTEN void round_group(const Operands& given, const Chunk chunk,
                                          Group<Rule>& group) {
  const Operands operands = given;
  for (size_t i = 0, begin = chunk.begin; begin < chunk.end; ++i, begin += kCodesPerScale) {
    round_block(operands, team_at(begin, chunk), group[i]);
  }
}

template <class Rule, class Storage>
HWY_NOINLINE HWY_FLATTEN void update_blocks(const auto c, const Operands& given,
                                            const Chunk chunk) {
  const Operands operands = given;
  Group<Rule> group;
  const size_t stride = group.size() * kCodesPerScale;
  for (size_t first = chunk.begin; first < chunk.end; first += stride) {
    const Chunk part = {.begin = first, .end = std::min(first + stride, chunk.end)};
    for (size_t i = 0, begin = first; begin < part.end; ++i, begin += kCodesPerScale) {
      if (begin + stride + kCodesPerScale <= operands.weights.visible.size) {
        prefetch_block<Storage>(operands, begin + stride);
      }
      update_block<Storage>(c, operands, team_at(begin, part), group[i]);
    }
    round_group<Rule>(given, part, group);
  }
}

void update_chunk(const Update& update, const Chunk& chunk) {
  const Operands operands = operands_of(update);
  for_each_rule([&]<class Rule>(const Rule&) HWY_ATTR {
    const Rule* rule = std::get_if<Rule>(&update.rule);
    if (rule == nullptr) return;
    auto c = coefficients_of(*rule, update);
    if (!apply_clip(operands, c)) return;
    if (operands.moment_type == StateDtype::int8) {
      with_storage(operands.weights, [&]<class Storage>(Storage) HWY_ATTR {
        update_blocks<Rule, Storage>(c, operands, chunk);
      });
      return;
    }
    with_types(operands, [&]<class... Types>(Types...)
                             HWY_ATTR { update_vectors<Types...>(c, operands, chunk); });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(update_chunk);

void apply_updates(std::span<const Update> updates, const Threads& threads) {
  std::vector<size_t> sizes;
  sizes.reserve(updates.size());
  for (const Update& update : updates) sizes.push_back(update.weights.visible.size);
  for_each_chunk(threads, sizes, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(update_chunk)(updates[chunk.array], chunk);
  });
}

}  // namespace mezzo::kernels
#endif
