// What the kernels that work row by row have in common.

#if defined(MEZZO_KERNELS_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_ROWS_INL_H
#undef MEZZO_KERNELS_ROWS_INL_H
#else
#define MEZZO_KERNELS_ROWS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <class Format>
HWY_INLINE const void* advanced(const void* data, size_t offset) {
  return static_cast<const Format::Element*>(data) + offset;
}

template <class Format>
HWY_INLINE void* advanced(void* data, size_t offset) {
  return static_cast<Format::Element*>(data) + offset;
}

// Widens `count` elements that lie `stride` apart.
template <class Format>
HWY_INLINE void widen(const void* data, size_t offset, size_t stride, size_t count, float* to) {
  using Element = Format::Element;
  const Element* from = static_cast<const Element*>(data) + offset;
  if (stride == 1) {
    for_each_vector(0, count,
                    [&](auto at) HWY_ATTR { Fp32::store(Format::load(from, at), to, at); });
    return;
  }
  std::array<Element, kLanes> gathered = {};
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    const size_t lanes = std::min(kLanes, count - at.index);
    for (size_t i = 0; i < lanes; ++i) gathered[i] = from[(at.index + i) * stride];
    Fp32::store(Format::load(gathered.data(), Whole{0}), to, at);
  });
}

inline void widen(Dtype dtype, const void* data, size_t offset, size_t stride, size_t count,
                  float* to) {
  with_format(dtype, [&]<class Format>(Format)
                         HWY_ATTR { widen<Format>(data, offset, stride, count, to); });
}

inline void narrow(const float* from, size_t count, Dtype dtype, void* data, size_t offset) {
  with_format(dtype, [&]<class Format>(Format) HWY_ATTR {
    void* to = advanced<Format>(data, offset);
    for_each_vector(0, count,
                    [&](auto at) HWY_ATTR { Format::store(Fp32::load(from, at), to, at); });
  });
}

// Lines that lie far apart defeat the hardware's prefetcher.
template <class Format>
HWY_INLINE void prefetch(const void* data, size_t offset, size_t count) {
  const auto* from = static_cast<const Format::Element*>(data) + offset;
  for (size_t i = 0; i < count; i += 64 / sizeof(*from)) hwy::Prefetch(from + i);
}

// Of four by four.
HWY_INLINE void transpose_square(const float* from, size_t from_pitch, float* to, size_t to_pitch) {
  constexpr hn::Full128<float> kFour;
  const auto a = hn::LoadU(kFour, from);
  const auto b = hn::LoadU(kFour, from + from_pitch);
  const auto c = hn::LoadU(kFour, from + (2 * from_pitch));
  const auto d = hn::LoadU(kFour, from + (3 * from_pitch));
  const auto ac_low = hn::InterleaveLower(kFour, a, c);
  const auto ac_high = hn::InterleaveUpper(kFour, a, c);
  const auto bd_low = hn::InterleaveLower(kFour, b, d);
  const auto bd_high = hn::InterleaveUpper(kFour, b, d);
  hn::StoreU(hn::InterleaveLower(kFour, ac_low, bd_low), kFour, to);
  hn::StoreU(hn::InterleaveUpper(kFour, ac_low, bd_low), kFour, to + to_pitch);
  hn::StoreU(hn::InterleaveLower(kFour, ac_high, bd_high), kFour, to + (2 * to_pitch));
  hn::StoreU(hn::InterleaveUpper(kFour, ac_high, bd_high), kFour, to + (3 * to_pitch));
}

// Of what `term(at)` returns for each vector of a row. Summed in pieces, so that small terms are
// not lost in a long row.
template <class Term>
HWY_INLINE float sum_over(size_t count, const Term& term) {
  constexpr size_t kPiece = 64 * kLanes;
  Floats total = hn::Zero(kF32);
  for (size_t begin = 0; begin < count; begin += kPiece) {
    Floats sum = hn::Zero(kF32);
    for_each_vector(begin, std::min(begin + kPiece, count),
                    [&](auto at) HWY_ATTR { sum = hn::Add(sum, at.padded(term(at), 0)); });
    total = hn::Add(total, sum);
  }
  return hn::ReduceSum(kF32, total);
}

// Likewise. A NaN may or may not be passed over.
template <class Term>
HWY_INLINE float max_over(size_t count, const Term& term) {
  Floats largest = splat(kMinusInfinity);
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    largest = hn::Max(largest, at.padded(term(at), kMinusInfinity));
  });
  return hn::ReduceMax(kF32, largest);
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
