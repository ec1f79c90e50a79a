// Highway's functions, made to pass NaN on and to take infinity, and those that it lacks.

#if defined(MEZZO_KERNELS_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_MATH_INL_H
#undef MEZZO_KERNELS_MATH_INL_H
#else
#define MEZZO_KERNELS_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <numbers>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// Highest power first.
HWY_INLINE Floats polynomial(Floats x, float highest, auto... rest) {
  Floats sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

// Both pass on a NaN in `x`. x86 gives the second operand where the two cannot be compared.
HWY_INLINE Floats at_least(Floats x, Floats least) {
  if constexpr (HWY_ARCH_X86) return hn::Max(least, x);
  return hn::IfThenElse(hn::Lt(x, least), least, x);
}
HWY_INLINE Floats at_most(Floats x, Floats most) {
  if constexpr (HWY_ARCH_X86) return hn::Min(most, x);
  return hn::IfThenElse(hn::Gt(x, most), most, x);
}

// Both pass on a NaN in either operand.
HWY_INLINE Floats larger(Floats a, Floats b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b));
}
HWY_INLINE Floats smaller(Floats a, Floats b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b));
}

// With a relative error under 3e-7. Results that would be subnormal, which is slow, are zero.
HWY_INLINE Floats exp(Floats x) {
  const Floats bounded = at_most(at_least(x, splat(-87.3F)), splat(89));
  // Adding this leaves a whole number in the last bits.
  const Floats shifter = splat(0x1.8p23F);
  const Floats shifted = hn::MulAdd(bounded, splat(std::numbers::log2e_v<float>), shifter);
  const Floats whole = hn::Sub(shifted, shifter);
  // ln 2 in two parts, of which the first is short enough to multiply exactly.
  constexpr float kHigh = 355.0F / 512;
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats rest =
      hn::NegMulAdd(whole, splat(kLow), hn::NegMulAdd(whole, splat(kHigh), bounded));
  const Floats near_one = polynomial(rest, 0.00829031307F, 0.0418979388F, 0.166676363F,
                                     0.499991495F, 0.999999707F, 1.0F);
#if HWY_TARGET <= HWY_AVX3
  const Floats power = hn::MulByFloorPow2(near_one, whole);
#else
  // In two factors, since 2 ** 128 is no float.
  const auto exponent = hn::Sub(hn::BitCast(kI32, shifted), hn::BitCast(kI32, shifter));
  const auto half = hn::ShiftRight<1>(exponent);
  const auto two_to = [](auto n) HWY_ATTR {
    return hn::BitCast(kF32, hn::ShiftLeft<23>(hn::Add(n, hn::Set(kI32, 127))));
  };
  const Floats power = hn::Mul(hn::Mul(near_one, two_to(half)), two_to(hn::Sub(exponent, half)));
#endif
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.3F)), power);
}

HWY_INLINE Floats log(Floats x) {
  const Floats special = hn::IfThenElse(hn::Eq(x, splat(0)), hn::Neg(hn::Inf(kF32)), hn::Sqrt(x));
  return hn::IfThenElse(hn::And(hn::Gt(x, splat(0)), hn::IsFinite(x)), hn::Log(kF32, x), special);
}

HWY_INLINE Floats tanh(Floats x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kF32, x)); }

HWY_INLINE Floats sigmoid(Floats x) {
  return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x))));
}

// A rational function, fitted to a relative error of 4e-7 in fp32 up to where erf rounds to 1.
HWY_INLINE Floats erf(Floats x) {
  const Floats square = hn::Mul(x, x);
  const Floats above = polynomial(square, 2.03592138e-06F, 0.000284758776F, 0.00379021971F,
                                  0.0528218779F, 0.191069246F, 1.12837914F);
  const Floats below = polynomial(square, 3.79389984e-05F, 0.00116725333F, 0.0150188517F,
                                  0.11436991F, 0.502663414F, 1.0F);
  return hn::IfThenElse(hn::Gt(square, splat(15.5F)), hn::CopySign(splat(1), x),
                        hn::Div(hn::Mul(x, above), below));
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
