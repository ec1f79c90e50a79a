#include "kernels/step/weights.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step/weights.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/jobs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void copy_chunk(const MasterCopy job, const Chunk& chunk) { run_chunk(job, chunk); }

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(copy_chunk);

void copy_master(const MasterCopy& job, const Threads& threads) {
  for_each_chunk(threads, job.weights.visible.size,
                 [&](const Chunk& chunk) { HWY_DYNAMIC_DISPATCH(copy_chunk)(job, chunk); });
}

}  // namespace mezzo::kernels
#endif
