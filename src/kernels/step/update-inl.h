// The update of one vector of weights. GPUs run this too: see Note [One arithmetic, two devices].

#if defined(MEZZO_KERNELS_RULES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_RULES_INL_H
#undef MEZZO_KERNELS_RULES_INL_H
#else
#define MEZZO_KERNELS_RULES_INL_H
#endif

#include "kernels/step/coefficients.h"
#include "kernels/step/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

// The moments of one vector of elements.
template <class Format, class At>
struct Moments {
  std::array<void*, 3> arrays;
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

// The rules: each returns the new weight, and knows nothing of how anything is stored.

HWY_INLINE Floats true_gradient(const auto& c, Floats weight, Floats gradient) {
  gradient = hn::Mul(gradient, splat(c.gradient_scale));
  return c.weight_decay == 0 ? gradient : hn::MulAdd(weight, splat(c.weight_decay), gradient);
}

HWY_INLINE Floats apply_rule(const SgdCoefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  Floats direction = true_gradient(c, weight, gradient);
  if (c.momentum != 0) {
    const Floats velocity = hn::MulAdd(direction, splat(c.gradient_share),
                                       hn::Mul(moments.template load<0>(), splat(c.momentum)));
    moments.template store<0>(velocity);
    direction = c.nesterov ? hn::MulAdd(velocity, splat(c.momentum), direction) : velocity;
  }
  return hn::NegMulAdd(direction, splat(c.lr), weight);
}

HWY_INLINE Floats apply_rule(const AdamCoefficients& c, Floats weight, Floats gradient,
                             const auto& moments) {
  gradient = true_gradient(c, weight, gradient);
  Floats mean = moments.template load<0>();
  mean = hn::MulAdd(hn::Sub(gradient, mean), splat(c.one_minus_beta1), mean);
  Floats square = hn::MulAdd(hn::Mul(gradient, splat(c.one_minus_beta2)), gradient,
                             hn::Mul(moments.template load<1>(), splat(c.beta2)));
  moments.template store<0>(mean);
  moments.template store<1>(square);
  if (c.amsgrad) {
    square = hn::Max(square, moments.template load<2>());
    moments.template store<2>(square);
  }
  const Floats denominator = hn::MulAdd(hn::Sqrt(square), splat(c.root_correction), splat(c.eps));
  return hn::NegMulAdd(hn::Div(mean, denominator), splat(c.step_size),
                       hn::Mul(weight, splat(c.weight_kept)));
}

template <class Storage, class Gradient, class At>
HWY_INLINE void update_vector(const auto& c, const Operands& operands, At at) {
  const Noise noise(operands.noise_key, at.index);
  const Moments<typename Storage::Moment, At> moments{operands.moments, at, noise};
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
