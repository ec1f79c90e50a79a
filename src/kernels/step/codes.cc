#include "kernels/step/codes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step/codes.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/step/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

template <class Body>
void with_code(bool are_squares, const Body& body) {
  are_squares ? body(SquareCode{}) : body(SignedCode{});
}

void encode_chunk(const float* values, const Codes codes, bool are_squares, const Chunk& chunk) {
  with_code(are_squares, [&]<class Code>(Code) HWY_ATTR {
    PendingCodes<Code, Alone> pending;
    for (size_t begin = chunk.begin; begin < chunk.end; begin += kCodesPerScale) {
      const Alone team = team_at(begin, chunk);
      pending.start();
      team.for_own_vectors([&](size_t number, auto at)
                               HWY_ATTR { pending.put(number, Fp32::load(values, at), at); });
      pending.store_scale(codes, team);
      pending.store_codes(codes, team, /*noise=*/1 << (kLevelShift - 1), /*stride=*/0);
    }
  });
}

void decode_chunk(const Codes codes, float* values, bool are_squares, const Chunk& chunk) {
  with_code(are_squares, [&]<class Code>(Code) HWY_ATTR {
    for_each_vector(chunk.begin, chunk.end, [&](auto at) HWY_ATTR {
      Fp32::store(load_codes<Code>(codes, at), values, at);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(encode_chunk);
HWY_EXPORT(decode_chunk);

void encode(const float* values, const Codes& codes, size_t size, bool are_squares,
            const Threads& threads) {
  for_each_chunk(threads, size, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(encode_chunk)(values, codes, are_squares, chunk);
  });
}

void decode(const Codes& codes, float* values, size_t size, bool are_squares,
            const Threads& threads) {
  for_each_chunk(threads, size, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(decode_chunk)(codes, values, are_squares, chunk);
  });
}

}  // namespace mezzo::kernels
#endif
