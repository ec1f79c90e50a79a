#include "kernels/weights.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/weights.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

void read_chunk(const Weights weights, float* values, const Chunk& chunk) {
  with_storage(weights, [&]<class Storage>(Storage) HWY_ATTR {
    for_each_vector(chunk.begin, chunk.end,
                    [&](auto at) HWY_ATTR { Fp32::store(Storage::load(weights, at), values, at); });
  });
}

void write_chunk(const Weights weights, const float* values, std::uint32_t key,
                 const Chunk& chunk) {
  with_storage(weights, [&]<class Storage>(Storage) HWY_ATTR {
    for_each_vector(chunk.begin, chunk.end, [&](auto at) HWY_ATTR {
      Storage::store(Fp32::load(values, at), Noise(key, at.index), weights, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(read_chunk);
HWY_EXPORT(write_chunk);

void read_master(const Weights& weights, std::span<float> values, const Threads& threads) {
  for_each_chunk(threads, values.size(), [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(read_chunk)(weights, values.data(), chunk);
  });
}

void write_master(const Weights& weights, std::span<const float> values, std::uint32_t key,
                  const Threads& threads) {
  for_each_chunk(threads, values.size(), [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(write_chunk)(weights, values.data(), key, chunk);
  });
}

}  // namespace mezzo::kernels
#endif
