#include "provider/program/plan.h"

#include <algorithm>

#include "kernels/gemm/packed.h"

namespace mezzo::provider {

// Each slot takes the lowest gap that it fits, which keeps a run within little memory that is
// likely to be in a cache.
void lay_out(Plan& plan) {
  std::vector<const Slot*> live;  // By offset.
  for (Slot& slot : plan.slots) {
    if (!slot.offset) continue;
    std::erase_if(live, [&](const Slot* other) { return other->last <= slot.first; });
    std::size_t offset = 0;
    auto next = live.begin();
    for (; next != live.end() && (*next)->offset < offset + slot.size; ++next) {
      offset = kernels::round_up((*next)->offset.value_or(0) + (*next)->size, 64);
    }
    slot.offset = offset;
    live.insert(next, &slot);
    plan.workspace_size = std::max(plan.workspace_size, offset + slot.size);
  }
}

}  // namespace mezzo::provider
