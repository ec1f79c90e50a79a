#if defined(MEZZO_KERNELS_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_SOFTMAX_INL_H
#undef MEZZO_KERNELS_SOFTMAX_INL_H
#else
#define MEZZO_KERNELS_SOFTMAX_INL_H
#endif

#include "kernels/math-inl.h"
#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// In place. A row that is all minus infinity becomes `if_masked`, which is 0 or NaN.
inline void softmax(float* row, size_t count, float if_masked) {
  const float largest = max_over(count, [=](auto at) HWY_ATTR { return Fp32::load(row, at); });
  const Floats shift = splat(largest == kMinusInfinity ? 0 : largest);
  const float sum = sum_over(count, [=](auto at) HWY_ATTR {
    const Floats power = exp(hn::Sub(Fp32::load(row, at), shift));
    Fp32::store(power, row, at);
    return power;
  });
  const Floats factor = splat(sum == 0 ? if_masked : 1 / sum);
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    Fp32::store(hn::Mul(Fp32::load(row, at), factor), row, at);
  });
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
