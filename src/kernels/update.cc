#include "kernels/update.h"

#include <vector>

#include "kernels/coefficients.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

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

// Works on local copies, because a vector store may alias anything that lives in memory.
template <class Storage, class Gradient>
HWY_NOINLINE HWY_FLATTEN void update_elements(const auto c, const Update& update,
                                              const Chunk& chunk) {
  const Weights weights = update.weights;
  const void* const gradient = update.gradient.values.data;
  const std::array<void*, 3> arrays = update.moments;
  const std::uint32_t key = update.noise_key;
  for_each_vector(chunk.begin, chunk.end, [=]<class At>(At at) HWY_ATTR {
    const Noise noise(key, at.index);
    const Moments<typename Storage::Moment, At> moments{arrays, at, noise};
    Storage::store(apply_rule(c, Storage::load(weights, at), Gradient::load(gradient, at), moments),
                   noise, weights, at);
  });
}

void update_chunk(const Update& update, const Chunk& chunk) {
  const auto run = [&](const auto c) HWY_ATTR {
    with_storage(update.weights, [&]<class Storage>(Storage) HWY_ATTR {
      if (update.gradient.values.dtype == Dtype::fp32) {
        update_elements<Storage, Fp32>(c, update, chunk);
      } else {
        update_elements<Storage, typename Storage::Visible>(c, update, chunk);
      }
    });
  };
  if (const auto* sgd = std::get_if<Sgd>(&update.rule)) {
    run(coefficients(*sgd, update));
  } else {
    run(coefficients(std::get<Adam>(update.rule), update));
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(update_chunk);

void apply_updates(std::span<const Update> updates, const Threads& threads) {
  std::vector<size_t> sizes;
  sizes.reserve(updates.size());
  for (const Update& update : updates) sizes.push_back(update.weights.visible.size);
  for_each_chunk(threads, sizes, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(update_chunk)(updates[chunk.array], chunk);
  });
}

}  // namespace mezzo::kernels
#endif
