#include "kernels/step/update.h"

#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step/update.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/update-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// Works on local copies, because a vector store may alias anything that lives in memory.
template <class Storage, class Gradient>
HWY_NOINLINE HWY_FLATTEN void update_elements(const auto c, const Operands& given,
                                              const Chunk& chunk) {
  const Operands operands = given;
  for_each_vector(chunk.begin, chunk.end,
                  [=](auto at) HWY_ATTR { update_vector<Storage, Gradient>(c, operands, at); });
}

void update_chunk(const Update& update, const Chunk& chunk) {
  const Operands operands = operands_of(update);
  for_each_rule([&]<class Rule>(const Rule&) HWY_ATTR {
    const Rule* rule = std::get_if<Rule>(&update.rule);
    if (rule == nullptr) return;
    auto c = coefficients_of(*rule, update);
    if (!apply_clip(operands, c)) return;
    with_types(operands, [&]<class Storage, class Gradient>(Storage, Gradient)
                             HWY_ATTR { update_elements<Storage, Gradient>(c, operands, chunk); });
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
