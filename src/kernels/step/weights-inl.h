// One type per way of storing weights. Each loads and stores the fp32 value that it stands for.

#if defined(MEZZO_KERNELS_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_WEIGHTS_INL_H
#undef MEZZO_KERNELS_WEIGHTS_INL_H
#else
#define MEZZO_KERNELS_WEIGHTS_INL_H
#endif

#include "core/formats.h"
#include "kernels/formats-inl.h"
#include "kernels/step/weights.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// 16 random bits for each element, from an integer hash of its index. Streams are independent.
class Noise {
 public:
  HWY_INLINE Noise(std::uint32_t key, size_t index)
      : counter_(hn::Add(
            hn::Mul(hn::Add(hn::Iota(kU32, 0), splat_bits(static_cast<std::uint32_t>(index))),
                    splat_bits(0x9E37'79B9)),
            splat_bits(key))) {}

  template <std::uint32_t kStream>
  [[nodiscard]] HWY_INLINE Bits stream() const {
    Bits x = hn::Xor(counter_, splat_bits(kStream / 2 * 0x68E3'1DA4));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), splat_bits(0x7FEB'352D));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), splat_bits(0x846C'A68B));
    x = hn::Xor(x, hn::ShiftRight<16>(x));
    return kStream % 2 == 0 ? hn::ShiftRight<16>(x) : hn::And(x, splat_bits(0xFFFF));
  }

 private:
  Bits counter_;
};

// The weights are all there is.
template <class Format>
struct Masterless {
  using Visible = Format;
  using UsualMoments = std::conditional_t<std::is_same_v<Format, Fp32>, Fp32, Bf16>;
  static constexpr size_t kMasterBytes = 0;

  static HWY_INLINE Floats load(const Weights& weights, auto at) {
    return Format::load(weights.visible.data, at);
  }
  static HWY_INLINE void store(Floats value, const Noise& noise, const Weights& weights, auto at) {
    Format::store_dithered(value, noise.stream<0>(), weights.visible.data, at);
  }
};

// See Note [The master of a bf16 weight].
struct Bf16WithRemainder {
  using Visible = Bf16;
  using UsualMoments = Fp32;
  static constexpr size_t kMasterBytes = 2;

  static HWY_INLINE Floats load(const Weights& weights, auto at) {
    const Floats visible = Bf16::load(weights.visible.data, at);
    const Bits remainder = hn::BitCast(kU32, hn::PromoteTo(kI32, at.load(kI16, weights.master)));
    // Below zero wraps round to a large number, so one comparison guards both ends.
    const auto valid =
        hn::Le(hn::Add(bits_of(hn::Abs(visible)), remainder), splat_bits(0x7F80'0000));
    return hn::BitCast(kF32, hn::Add(bits_of(visible), hn::IfThenElseZero(valid, remainder)));
  }
  static HWY_INLINE void store(Floats value, const Noise& /*noise*/, const Weights& weights,
                               auto at) {
    Bf16::store_top_half(Bf16::add_unless_nan(value, splat_bits(0x8000)), weights.visible.data, at);
    Bf16::store_top_half(hn::ShiftLeft<16>(bits_of(value)), weights.master, at);
  }
};

struct Fp16WithMaster {
  using Visible = Fp16;
  using UsualMoments = Fp32;
  static constexpr size_t kMasterBytes = 4;

  static HWY_INLINE Floats load(const Weights& weights, auto at) {
    const Floats visible = Fp16::load(weights.visible.data, at);
    const Floats master = Fp32::load(weights.master, at);
    return hn::IfThenElse(hn::Eq(Fp16::round(master), visible), master, visible);
  }
  static HWY_INLINE void store(Floats value, const Noise& /*noise*/, const Weights& weights,
                               auto at) {
    Fp16::store(value, weights.visible.data, at);
    Fp32::store(value, weights.master, at);
  }
};

// Calls `body` with the type that describes `weights`.
template <class Body>
HWY_INLINE void with_storage(const Weights& weights, const Body& body) {
  const Dtype dtype = weights.visible.dtype;
  switch (weights.master == nullptr ? MasterKind::none : traits_of(dtype).master) {
    case MasterKind::none:
      return with_format(dtype, [&]<class Format>(Format) HWY_ATTR { body(Masterless<Format>{}); });
    case MasterKind::remainder:
      return body(Bf16WithRemainder{});
    case MasterKind::fp32_copy:
      return body(Fp16WithMaster{});
  }
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
