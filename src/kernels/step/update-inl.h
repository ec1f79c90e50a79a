// The update of one vector of weights. GPUs run this too: see Note [One arithmetic, two devices].

#if defined(MEZZO_KERNELS_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_UPDATE_INL_H
#undef MEZZO_KERNELS_UPDATE_INL_H
#else
#define MEZZO_KERNELS_UPDATE_INL_H
#endif

#include "kernels/step/coefficients.h"
#include "kernels/step/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// The moments of one vector of elements.
template <class Format, class At>
struct Moments {
  std::array<void*, kMostMoments> arrays;
  At at;
  Noise noise;

  template <size_t kIndex>
  [[nodiscard]] HWY_INLINE Floats load() const {
    return Format::load(std::get<kIndex>(arrays), at);
  }
  template <size_t kIndex>
  HWY_INLINE void store(Floats value) const {
    Format::store_dithered(value, noise.template stream<kIndex + 1>(), std::get<kIndex>(arrays),
                           at);
  }
};

// Unscaled, clipped and with the decay of the weight added.
HWY_INLINE Floats true_gradient(const auto& c, Floats weight, Floats gradient) {
  gradient = hn::Mul(gradient, splat(c.gradient_scale));
  return c.weight_decay == 0 ? gradient : hn::MulAdd(weight, splat(c.weight_decay), gradient);
}

}  // namespace mezzo::kernels::HWY_NAMESPACE

#define MEZZO_RULE_ARITHMETIC
#include "kernels/step/rules/all.h"
#undef MEZZO_RULE_ARITHMETIC

namespace mezzo::kernels::HWY_NAMESPACE {

template <class Storage, class Gradient, class At>
HWY_INLINE void update_vector(const auto& c, const Operands& operands, At at) {
  const Noise noise(operands.noise_key, at.index);
  const Moments<typename Storage::MomentFormat, At> moments{operands.moments, at, noise};
  const Floats weight = Storage::load(operands.weights, at);
  Storage::store(apply_rule(c, weight, Gradient::load(operands.gradient, at), moments), noise,
                 operands.weights, at);
}

// Calls `body` with the types that describe the weights and the gradient.
template <class Body>
HWY_INLINE void with_types(const Operands& operands, const Body& body) {
  with_storage(operands.weights, [&]<class Storage>(Storage storage) HWY_ATTR {
    if (operands.gradient_type == Dtype::fp32) {
      body(storage, Fp32{});
    } else {
      body(storage, typename Storage::Visible{});
    }
  });
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
