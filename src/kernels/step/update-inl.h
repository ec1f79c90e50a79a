// The update of one vector of weights, or with 8-bit moments of one block. GPUs run this too: see
// Note [One arithmetic, two devices].

#if defined(MEZZO_KERNELS_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_UPDATE_INL_H
#undef MEZZO_KERNELS_UPDATE_INL_H
#else
#define MEZZO_KERNELS_UPDATE_INL_H
#endif

#include "kernels/step/codes-inl.h"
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

template <class Rule, size_t kIndex>
using CodeOf = std::conditional_t<Rule().moments()[kIndex].is_square, SquareCode, SignedCode>;

template <class Rule, class Team>
struct PendingMoments {
  static constexpr bool kHasSecond = Rule().moments()[1].name != nullptr;

  // Calls `body` with each that is in use, and its number.
  template <class Body>
  HWY_INLINE void for_each(const Operands& operands, const Body& body) {
    if (operands.scales[0] != nullptr) body(first, 0);
    if (kHasSecond && operands.scales[1] != nullptr) body(second, 1);
  }

  PendingCodes<CodeOf<Rule, 0>, Team> first;
  PendingCodes<CodeOf<Rule, 1>, Team> second;
};

// The moments of one vector of a block, in 8 bits. A rule that uses a third moment never gets
// these.
template <class Rule, class Team, class At>
struct CodedMoments {
  const Operands* operands;
  PendingMoments<Rule, Team>* pending;
  size_t number;
  At at;

  template <size_t kIndex>
  [[nodiscard]] HWY_INLINE Floats load() const {
    if constexpr (kIndex < kMostCodedMoments) {
      return load_codes<CodeOf<Rule, kIndex>>(operands->codes(kIndex), at);
    } else {
      return splat(0);
    }
  }
  template <size_t kIndex>
  HWY_INLINE void store([[maybe_unused]] Floats value) const {
    if constexpr (kIndex == 0) pending->first.put(number, value, at);
    if constexpr (kIndex == 1) pending->second.put(number, value, at);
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

template <class Format>
struct GradientIn {
  static HWY_INLINE Floats load(const Operands& operands, auto at) {
    return Format::load(operands.gradient, at);
  }
};

// Costs a branch for each vector, and spares the compiler a second copy of the whole update.
template <class Storage>
struct AnyGradient {
  static HWY_INLINE Floats load(const Operands& operands, auto at) {
    return operands.gradient_type == Dtype::fp32 ? Fp32::load(operands.gradient, at)
                                                 : Storage::Visible::load(operands.gradient, at);
  }
};

template <class Storage, class Gradient>
HWY_INLINE void update_weights(const auto& c, const Operands& operands, const auto& moments,
                               auto at) {
  const Floats weight = Storage::load(operands.weights, at);
  Storage::store(apply_rule(c, weight, Gradient::load(operands, at), moments),
                 Noise(operands.noise_key, at.index), operands.weights, at);
}

template <class Storage, class Gradient, class MomentFormat, class At>
HWY_INLINE void update_vector(const auto& c, const Operands& operands, At at) {
  const Moments<MomentFormat, At> moments{operands.moments, at,
                                          Noise(operands.noise_key, at.index)};
  update_weights<Storage, Gradient>(c, operands, moments, at);
}

// The first half of a block's update. The weights move by the new moments before those are rounded.
template <class Storage, class Rule, class Team>
HWY_INLINE void update_block(const auto& c, const Operands& operands, const Team& team,
                             PendingMoments<Rule, Team>& pending) {
  pending.first.start();
  pending.second.start();
  team.for_own_vectors([&](size_t number, auto at) HWY_ATTR {
    const CodedMoments<Rule, Team, decltype(at)> moments{&operands, &pending, number, at};
    update_weights<Storage, AnyGradient<Storage>>(c, operands, moments, at);
  });
  pending.for_each(operands, [&](auto& values, size_t moment)
                                 HWY_ATTR { values.store_scale(operands.codes(moment), team); });
}

// The second half. One hash for the block makes each element's noise uniform and new in each step,
// and strides of the golden ratio spread it evenly over the elements.
template <class Rule, class Team>
HWY_INLINE void round_block(const Operands& operands, const Team& team,
                            PendingMoments<Rule, Team>& pending) {
  pending.for_each(operands, [&](const auto& values, size_t moment) HWY_ATTR {
    const std::uint32_t noise = noise_key(operands.noise_key, team.begin + moment);
    values.store_codes(operands.codes(moment), team, noise, /*stride=*/0x9'E370);
  });
}

// Calls `body` with the types that describe the weights, the gradient and moments without codes.
template <class Body>
HWY_INLINE void with_types(const Operands& operands, const Body& body) {
  with_storage(operands.weights, [&]<class Storage>(Storage storage) HWY_ATTR {
    using Usual = Storage::UsualMoments;
    constexpr bool kUsuallyWide = std::is_same_v<Usual, Fp32>;
    if ((operands.moment_type == StateDtype::fp32) != kUsuallyWide) {
      body(storage, AnyGradient<Storage>{}, std::conditional_t<kUsuallyWide, Bf16, Fp32>{});
    } else if (operands.gradient_type == Dtype::fp32) {
      body(storage, GradientIn<Fp32>{}, Usual{});
    } else {
      body(storage, GradientIn<typename Storage::Visible>{}, Usual{});
    }
  });
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
