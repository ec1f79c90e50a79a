// Highway's functions, made to pass NaN on and to take infinity.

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

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
