// The jobs that take each element by itself, but for the update. GPUs run this too: see
// Note [One arithmetic, two devices].
//
// Each `run_vectors` is given a `for_each`, which calls its argument with the place of each vector.

#if defined(MEZZO_KERNELS_JOBS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_JOBS_INL_H
#undef MEZZO_KERNELS_JOBS_INL_H
#else
#define MEZZO_KERNELS_JOBS_INL_H
#endif

#include "core/formats.h"
#include "kernels/convert.h"
#include "kernels/step/gradients.h"
#include "kernels/step/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

template <class ForEach>
HWY_INLINE void run_vectors(const Conversion& job, const ForEach& for_each) {
  const void* from = job.from.data;
  void* to = job.to.data;
  with_format(job.from.dtype, [&]<class From>(From) HWY_ATTR {
    with_format(job.to.dtype, [&]<class To>(To) HWY_ATTR {
      for_each([=](auto at) HWY_ATTR { To::store(From::load(from, at), to, at); });
    });
  });
}

template <class ForEach>
HWY_INLINE void run_vectors(const Unscaling& job, const ForEach& for_each) {
  const void* values = job.gradient.values.data;
  void* result = job.result.data;
  const auto multiplier = static_cast<float>(job.gradient.multiplier);
  const auto run = [&]<class From, class To>(From, To) HWY_ATTR {
    for_each([=](auto at) HWY_ATTR {
      To::store(hn::Mul(From::load(values, at), splat(multiplier)), result, at);
    });
  };
  with_format(job.gradient.values.dtype, [&](auto format) HWY_ATTR {
    job.result.dtype == Dtype::fp32 ? run(format, Fp32()) : run(format, format);
  });
}

// See Note [Summing gradients in 16 bits].
template <class ForEach>
HWY_INLINE void run_vectors(const Accumulation& job, const ForEach& for_each) {
  const auto roundoff = static_cast<float>(unit_roundoff(job.sum.dtype));
  with_format(job.sum.dtype, [&]<class Format>(Format) HWY_ATTR {
    for_each([=](auto at) HWY_ATTR {
      const Floats before = Format::load(job.sum.data, at);
      const Floats dropped = job.has_carry ? Bf16::load(job.carry, at) : splat(0);
      const auto belongs = hn::Le(hn::Abs(dropped), hn::Mul(hn::Abs(before), splat(roundoff)));
      const Floats total = hn::Add(
          before, hn::Add(Format::load(job.addend, at), hn::IfThenElseZero(belongs, dropped)));
      Format::store(total, job.sum.data, at);
      Bf16::store(hn::Sub(total, Format::round(total)), job.carry, at);
    });
  });
}

template <class ForEach>
HWY_INLINE void run_vectors(const MasterCopy& job, const ForEach& for_each) {
  with_storage(job.weights, [&]<class Storage>(Storage) HWY_ATTR {
    if (job.direction == MasterCopy::read) {
      for_each([=](auto at)
                   HWY_ATTR { Fp32::store(Storage::load(job.weights, at), job.values, at); });
      return;
    }
    for_each([=](auto at) HWY_ATTR {
      Storage::store(Fp32::load(job.values, at), Noise(job.noise_key, at.index), job.weights, at);
    });
  });
}

// One CPU thread's part of a job.
template <class Job>
HWY_INLINE void run_chunk(const Job& job, const Chunk& chunk) {
  run_vectors(job,
              [&](const auto& body) HWY_ATTR { for_each_vector(chunk.begin, chunk.end, body); });
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
