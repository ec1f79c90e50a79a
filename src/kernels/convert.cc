#include "kernels/convert.h"

#include <atomic>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void convert_chunk(const ConstSpan from, const Span to, const Chunk& chunk) {
  with_format(from.dtype, [&]<class From>(From) HWY_ATTR {
    with_format(to.dtype, [&]<class To>(To) HWY_ATTR {
      for_each_vector(chunk.begin, chunk.end,
                      [&](auto at) HWY_ATTR { To::store(From::load(from.data, at), to.data, at); });
    });
  });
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

bool chunk_converts_to(const ConstSpan from, const ConstSpan converted, const Chunk& chunk) {
  auto differs = hn::MaskFalse(kF32);
  with_format(from.dtype, [&]<class From>(From) HWY_ATTR {
    with_format(converted.dtype, [&]<class To>(To) HWY_ATTR {
      for_each_vector(chunk.begin, chunk.end, [&](auto at) HWY_ATTR {
        const auto same =
            hn::Eq(To::round(From::load(from.data, at)), To::load(converted.data, at));
        differs = hn::Or(differs, hn::Not(same));
      });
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
HWY_EXPORT(chunk_converts_to);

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

bool converts_to(ConstSpan from, ConstSpan converted, const Threads& threads) {
  std::atomic<bool> same = true;
  for_each_chunk(threads, from.size, [&](const Chunk& chunk) {
    if (same && !HWY_DYNAMIC_DISPATCH(chunk_converts_to)(from, converted, chunk)) same = false;
  });
  return same;
}

}  // namespace mezzo::kernels
#endif
