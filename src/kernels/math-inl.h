// Highway's functions, made to pass NaN on and to take infinity, and those that it lacks.

#if defined(MEZZO_KERNELS_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_MATH_INL_H
#undef MEZZO_KERNELS_MATH_INL_H
#else
#define MEZZO_KERNELS_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// For x up to 88.
HWY_INLINE Floats exp(Floats x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF32, x)); }

HWY_INLINE Floats tanh(Floats x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kF32, x)); }

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Gt(x, splat(0)), splat(1), small), hn::Add(splat(1), small));
}

// Highest power first.
HWY_INLINE Floats polynomial(Floats x, float highest, auto... rest) {
  Floats sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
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
