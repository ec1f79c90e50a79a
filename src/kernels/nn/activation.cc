// Each of these is its input times a gate between 0 and 1.

#include "kernels/nn/activation.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/activation.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr float kHalfRoot = std::numbers::sqrt2_v<float> / 2;
constexpr float kPeakDensity = kHalfRoot * std::numbers::inv_sqrtpi_v<float>;

struct NormalGate {
  static HWY_INLINE Floats value(Floats x) {
    return hn::MulAdd(erf(hn::Mul(x, splat(kHalfRoot))), splat(0.5F), splat(0.5F));
  }
  static HWY_INLINE Floats slope(Floats x, Floats /*value*/) {
    return hn::Mul(exp(hn::Mul(hn::Mul(x, x), splat(-0.5F))), splat(kPeakDensity));
  }
};

struct SigmoidGate {
  static HWY_INLINE Floats value(Floats x) { return sigmoid(x); }
  static HWY_INLINE Floats slope(Floats /*x*/, Floats value) {
    return hn::NegMulAdd(value, value, value);
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
struct TanhGate {
  static constexpr float kLinear = 4 * kPeakDensity;
  static constexpr float kCubic = 0.044715F * kLinear;

  static HWY_INLINE Floats value(Floats x) {
    return sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), kCubic, kLinear)));
  }
  static HWY_INLINE Floats slope(Floats x, Floats value) {
    return hn::Mul(SigmoidGate::slope(x, value), polynomial(hn::Mul(x, x), 3 * kCubic, kLinear));
  }
};

template <class Gate>
void run_gate(const ConstSpan input, const void* gradient, void* to, const Chunk& chunk) {
  with_format(input.dtype, [&]<class Format>(Format) HWY_ATTR {
    if (gradient == nullptr) {
      for_each_vector(chunk.begin, chunk.end, [=](auto at) HWY_ATTR {
        const Floats x = Format::load(input.data, at);
        Format::store(hn::Mul(x, Gate::value(x)), to, at);
      });
      return;
    }
    for_each_vector(chunk.begin, chunk.end, [=](auto at) HWY_ATTR {
      const Floats x = Format::load(input.data, at);
      const Floats gate = Gate::value(x);
      const Floats slope = hn::MulAdd(x, Gate::slope(x, gate), gate);
      Format::store(hn::Mul(Format::load(gradient, at), slope), to, at);
    });
  });
}

void run_chunk(Activation activation, const ConstSpan input, const void* gradient, void* to,
               const Chunk& chunk) {
  switch (activation) {
    case Activation::gelu:
      run_gate<NormalGate>(input, gradient, to, chunk);
      break;
    case Activation::gelu_tanh:
      run_gate<TanhGate>(input, gradient, to, chunk);
      break;
    case Activation::silu:
      run_gate<SigmoidGate>(input, gradient, to, chunk);
      break;
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(run_chunk);

void activate(Activation activation, ConstSpan input, const void* gradient, void* result,
              const Threads& threads) {
  for_each_chunk(threads, input.size, [&](const Chunk& chunk) {
    HWY_DYNAMIC_DISPATCH(run_chunk)(activation, input, gradient, result, chunk);
  });
}

}  // namespace mezzo::kernels
#endif
