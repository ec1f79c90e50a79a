// One traits type per number format: load as fp32 lanes, round and store. Included once for each
// SIMD target, like every -inl.h file.

#if defined(MEZZO_KERNELS_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_FORMATS_INL_H
#undef MEZZO_KERNELS_FORMATS_INL_H
#else
#define MEZZO_KERNELS_FORMATS_INL_H
#endif

// See Note [One arithmetic, two devices].
#ifndef MEZZO_CUDA_LANES
#include <hwy/highway.h>
#endif

#include <cstdint>

#include "mezzo/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
inline constexpr FloatTag kF32;
inline constexpr hn::RebindToUnsigned<FloatTag> kU32;
inline constexpr hn::RebindToSigned<FloatTag> kI32;
inline constexpr hn::Rebind<std::uint16_t, FloatTag> kU16;
inline constexpr hn::Rebind<std::int16_t, FloatTag> kI16;
inline constexpr hn::Rebind<hwy::float16_t, FloatTag> kF16;
inline constexpr size_t kLanes = hn::MaxLanes(kF32);

using Floats = hn::Vec<FloatTag>;
using Bits = hn::Vec<decltype(kU32)>;

// Where one vector lies in an array: all its lanes, or the few at the array's end.
struct Whole {
  size_t index;

  template <class Tag>
  [[nodiscard]] HWY_INLINE hn::Vec<Tag> load(Tag tag, const void* array) const {
    return hn::LoadU(tag, static_cast<const hn::TFromD<Tag>*>(array) + index);
  }
  template <class Tag>
  HWY_INLINE void store(hn::Vec<Tag> value, Tag tag, void* array) const {
    hn::StoreU(value, tag, static_cast<hn::TFromD<Tag>*>(array) + index);
  }
  [[nodiscard]] static HWY_INLINE Floats padded(Floats value, float /*padding*/) { return value; }
};

struct Tail {
  size_t index;
  size_t count;

  // The lanes past the end are zero.
  template <class Tag>
  [[nodiscard]] HWY_INLINE hn::Vec<Tag> load(Tag tag, const void* array) const {
    return hn::LoadN(tag, static_cast<const hn::TFromD<Tag>*>(array) + index, count);
  }
  template <class Tag>
  HWY_INLINE void store(hn::Vec<Tag> value, Tag tag, void* array) const {
    hn::StoreN(value, tag, static_cast<hn::TFromD<Tag>*>(array) + index, count);
  }
  // `value` with `padding` in the lanes past the end.
  [[nodiscard]] HWY_INLINE Floats padded(Floats value, float padding) const {
    return hn::IfThenElse(hn::FirstN(kF32, count), value, hn::Set(kF32, padding));
  }
};

template <class Body>
HWY_INLINE void for_each_vector(size_t begin, size_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(Whole{begin});
  if (begin < end) body(Tail{.index = begin, .count = end - begin});
}

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Bits splat_bits(std::uint32_t value) { return hn::Set(kU32, value); }
HWY_INLINE Bits bits_of(Floats value) { return hn::BitCast(kU32, value); }

// In each format, `store` rounds to nearest with ties to even. `store_dithered` rounds up with the
// probability that makes the expected result exact, given 16 random bits in each lane of `noise`.

struct Fp32 {
  using Element = float;

  static HWY_INLINE Floats load(const void* array, auto at) { return at.load(kF32, array); }
  static HWY_INLINE void store(Floats value, void* array, auto at) { at.store(value, kF32, array); }
  static HWY_INLINE Floats round(Floats value) { return value; }
  static HWY_INLINE void store_dithered(Floats value, Bits /*noise*/, void* array, auto at) {
    store(value, array, at);
  }
};

// The top half of a float32. Highway leaves the rounding of its own conversion unspecified.
struct Bf16 {
  using Element = std::uint16_t;

  static HWY_INLINE Floats load(const void* array, auto at) {
    return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, at.load(kU16, array))));
  }
  // Adding to a NaN could carry it into infinity or zero, so it is only made quiet.
  static HWY_INLINE Bits add_unless_nan(Floats value, Bits addend) {
    return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(value)),
                          hn::Or(bits_of(value), splat_bits(0x0040'0000)),
                          hn::Add(bits_of(value), addend));
  }
  static HWY_INLINE void store_top_half(Bits bits, void* array, auto at) {
    at.store(hn::DemoteTo(kI16, hn::ShiftRight<16>(hn::BitCast(kI32, bits))), kI16, array);
  }
  static HWY_INLINE Bits add_half_step(Floats value) {
    const Bits odd = hn::And(hn::ShiftRight<16>(bits_of(value)), splat_bits(1));
    return add_unless_nan(value, hn::Add(odd, splat_bits(0x7FFF)));
  }
  static HWY_INLINE void store(Floats value, void* array, auto at) {
    store_top_half(add_half_step(value), array, at);
  }
  static HWY_INLINE Floats round(Floats value) {
    return hn::BitCast(kF32, hn::And(add_half_step(value), splat_bits(0xFFFF'0000)));
  }
  static HWY_INLINE void store_dithered(Floats value, Bits noise, void* array, auto at) {
    store_top_half(add_unless_nan(value, noise), array, at);
  }
};

struct Fp16 {
  using Element = std::uint16_t;

  static HWY_INLINE Floats widen(hn::Vec<decltype(kF16)> narrow) {
    const Floats value = hn::PromoteTo(kF32, narrow);
    if constexpr (HWY_TARGET <= HWY_AVX2) return value;
    // Without an instruction for it, Highway reads infinity and NaN as numbers from 65,536 up.
    const Floats special = hn::BitCast(kF32, hn::Or(bits_of(value), splat_bits(0x7F80'0000)));
    return hn::IfThenElse(hn::Ge(hn::Abs(value), splat(0x1p16F)), special, value);
  }
  static HWY_INLINE Floats load(const void* array, auto at) {
    return widen(hn::BitCast(kF16, at.load(kU16, array)));
  }
  static HWY_INLINE void store(Floats value, void* array, auto at) {
    at.store(hn::BitCast(kU16, hn::DemoteTo(kF16, value)), kU16, array);
  }
  static HWY_INLINE Floats round(Floats value) { return widen(hn::DemoteTo(kF16, value)); }
  // Counts in units of fp16's spacing at `value`. 13 bits of noise keep the sum exact.
  static HWY_INLINE void store_dithered(Floats value, Bits noise, void* array, auto at) {
    const Floats binade = hn::BitCast(kF32, hn::And(bits_of(value), splat_bits(0x7F80'0000)));
    const Floats spacing =
        hn::Mul(hn::Clamp(binade, splat(0x1p-14F), splat(0x1p16F)), splat(0x1p-10F));
    const Floats fraction =
        hn::Mul(hn::ConvertTo(kF32, hn::BitCast(kI32, hn::ShiftRight<3>(noise))), splat(0x1p-13F));
    const Floats steps = hn::Floor(hn::Add(hn::Div(hn::Abs(value), spacing), fraction));
    store(hn::CopySign(hn::Mul(steps, spacing), value), array, at);
  }
};

// Calls `body` with the traits of `dtype`.
template <class Body>
HWY_INLINE auto with_format(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::bf16:
      return body(Bf16{});
    case Dtype::fp16:
      return body(Fp16{});
    case Dtype::fp32:
      break;
  }
  return body(Fp32{});
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
