#include "kernels/nn/cross_entropy.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/cross_entropy.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"
#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

float loss_of_row(const CrossEntropy& problem, size_t row, Normalizer& normalizer) {
  normalizer = {};
  if (problem.targets[row] == problem.ignored) return 0;
  const size_t classes = problem.classes;
  return with_format(problem.logits.dtype, [&]<class Format>(Format) HWY_ATTR {
    const void* logits = advanced<Format>(problem.logits.data, row * classes);
    const float largest =
        max_over(classes, [=](auto at) HWY_ATTR { return Format::load(logits, at); });
    const auto shifted = [=](auto at)
                             HWY_ATTR { return hn::Sub(Format::load(logits, at), splat(largest)); };
    const float log_sum =
        std::log(sum_over(classes, [=](auto at) HWY_ATTR { return exp(shifted(at)); }));
    normalizer = {.largest = largest, .log_sum = log_sum};
    const Tail target = {.index = static_cast<size_t>(problem.targets[row]), .count = 1};
    const float loss = log_sum - hn::GetLane(shifted(target));
    if (problem.smoothing == 0) return loss;
    const float uniform = log_sum - (sum_over(classes, shifted) / static_cast<float>(classes));
    return ((1 - problem.smoothing) * loss) + (problem.smoothing * uniform);
  });
}

template <class From, class To>
void write_gradient(const CrossEntropy& problem, size_t row, const Normalizer normalizer,
                    float factor, void* gradient) {
  const void* logits = advanced<From>(problem.logits.data, row * problem.classes);
  void* to = advanced<To>(gradient, row * problem.classes);
  if (problem.targets[row] == problem.ignored) {
    std::fill_n(static_cast<To::Element*>(to), problem.classes, 0);
    return;
  }
  const auto slope = [=](auto at, float wanted) HWY_ATTR {
    const Floats shifted = hn::Sub(From::load(logits, at), splat(normalizer.largest));
    const Floats probability = exp(hn::Sub(shifted, splat(normalizer.log_sum)));
    return hn::Mul(hn::Sub(probability, splat(wanted)), splat(factor));
  };
  const float share = problem.smoothing / static_cast<float>(problem.classes);
  const Tail target = {.index = static_cast<size_t>(problem.targets[row]), .count = 1};
  const Floats at_target = slope(target, 1 - problem.smoothing + share);
  for_each_vector(0, problem.classes,
                  [=](auto at) HWY_ATTR { To::store(slope(at, share), to, at); });
  To::store(at_target, to, target);
}

void gradient_of_row(const CrossEntropy& problem, size_t row, const Normalizer normalizer,
                     float factor, const Span gradient) {
  with_format(problem.logits.dtype, [&]<class From>(From) HWY_ATTR {
    with_format(gradient.dtype, [&]<class To>(To) HWY_ATTR {
      write_gradient<From, To>(problem, row, normalizer, factor, gradient.data);
    });
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(loss_of_row);
HWY_EXPORT(gradient_of_row);

void cross_entropy(const CrossEntropy& problem, float* losses, Normalizer* normalizers,
                   const Threads& threads) {
  for_each_row(threads, problem.targets.size(), problem.classes, [&](size_t row) {
    losses[row] = HWY_DYNAMIC_DISPATCH(loss_of_row)(problem, row, normalizers[row]);
  });
}

void cross_entropy_backward(const CrossEntropy& problem, const Normalizer* normalizers,
                            const float* loss_gradients, Span gradient, const Threads& threads) {
  for_each_row(threads, problem.targets.size(), problem.classes, [&](size_t row) {
    HWY_DYNAMIC_DISPATCH(gradient_of_row)(problem, row, normalizers[row], loss_gradients[row],
                                          gradient);
  });
}

void cross_entropy_with_gradient(const CrossEntropy& problem, float* losses,
                                 const float* loss_gradients, Span gradient,
                                 const Threads& threads) {
  for_each_row(threads, problem.targets.size(), problem.classes, [&](size_t row) {
    Normalizer normalizer = {};  // NOLINT(misc-const-correctness): the next line writes it.
    losses[row] = HWY_DYNAMIC_DISPATCH(loss_of_row)(problem, row, normalizer);
    if (loss_gradients == nullptr) return;
    HWY_DYNAMIC_DISPATCH(gradient_of_row)(problem, row, normalizer, loss_gradients[row], gradient);
  });
}

}  // namespace mezzo::kernels
#endif
