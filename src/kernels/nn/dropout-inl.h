#if defined(MEZZO_KERNELS_DROPOUT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_DROPOUT_INL_H
#undef MEZZO_KERNELS_DROPOUT_INL_H
#else
#define MEZZO_KERNELS_DROPOUT_INL_H
#endif

#include "kernels/formats-inl.h"
#include "kernels/nn/dropout.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// What dropout multiplies elements by.
class DropoutFactors {
 public:
  explicit DropoutFactors(const Dropout& dropout)
      : low_key_(static_cast<std::uint32_t>(dropout.key)),
        high_key_(static_cast<std::uint32_t>(dropout.key >> 32)),
        threshold_(static_cast<std::uint32_t>(dropout.probability * 0x1p32)),
        kept_(static_cast<float>(1 / (1 - dropout.probability))) {}

  // Half of the key enters between the rounds, so that no mask is another one shifted. Masks repeat
  // after 2^32 elements.
  [[nodiscard]] HWY_INLINE Floats from(size_t index) const {
    Bits x = hn::Add(hn::Iota(kU32, 0), splat_bits(static_cast<std::uint32_t>(index) + low_key_));
    x = hn::Mul(x, splat_bits(0x9E37'79B9));
    x = hn::Mul(hn::Xor3(x, hn::ShiftRight<16>(x), splat_bits(high_key_)), splat_bits(0x7FEB'352D));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), splat_bits(0x846C'A68B));
    return hn::IfThenZeroElse(hn::RebindMask(kF32, hn::Lt(x, splat_bits(threshold_))),
                              splat(kept_));
  }

 private:
  std::uint32_t low_key_;
  std::uint32_t high_key_;
  std::uint32_t threshold_;
  float kept_;
};

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
