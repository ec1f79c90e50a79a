#include "kernels/convert.h"

#include <atomic>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/jobs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void convert_chunk(const ConstSpan from, const Span to, const Chunk& chunk) {
  run_chunk(Conversion{.from = from, .to = to}, chunk);
}

bool convert_chunk_exactly(const ConstSpan from, const Span to, const Chunk& chunk) {
  auto differs = hn::MaskFalse(kF32);
  with_format(to.dtype, [&]<class To>(To) HWY_ATTR {
    for_each_vector(chunk.begin, chunk.end, [&](auto at) HWY_ATTR {
      const Floats value = Fp32::load(from.data, at);
      differs = hn::Or(differs, hn::Not(hn::Eq(To::round(value), value)));
      To::store(value, to.data, at);
    });
  });
  return hn::AllFalse(kF32, differs);
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(convert_chunk);
HWY_EXPORT(convert_chunk_exactly);

void convert(ConstSpan from, Span to, const Threads& threads) {
  for_each_chunk(threads, from.size,
                 [&](const Chunk& chunk) { HWY_DYNAMIC_DISPATCH(convert_chunk)(from, to, chunk); });
}

bool convert_exactly(ConstSpan from, Span to, const Threads& threads) {
  std::atomic<bool> exact = true;
  for_each_chunk(threads, from.size, [&](const Chunk& chunk) {
    if (exact && !HWY_DYNAMIC_DISPATCH(convert_chunk_exactly)(from, to, chunk)) exact = false;
  });
  return exact;
}

}  // namespace mezzo::kernels
#endif
