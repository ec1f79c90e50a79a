#include "kernels/nn/dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/dropout.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/nn/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void drop_chunk(const Dropout& dropout, const ConstSpan from, void* to, const Chunk& chunk) {
  const DropoutFactors factors(dropout);
  with_format(from.dtype, [&]<class Format>(Format) HWY_ATTR {
    for_each_vector(chunk.begin, chunk.end, [=](auto at) HWY_ATTR {
      Format::store(hn::Mul(Format::load(from.data, at), factors.from(at.index)), to, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(drop_chunk);

void drop(const Dropout& dropout, ConstSpan from, void* to, const Threads& threads) {
  for_each_chunk(threads, from.size, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(drop_chunk)(dropout, from, to, chunk);
  });
}

}  // namespace mezzo::kernels
#endif
