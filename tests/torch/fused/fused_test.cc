// mezzo's own op kernels on every SIMD target, against LibTorch in fp32.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "../../kernels/targets.h"
#include "torch/cast/region.h"
#include "torch/routes/widening.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(FusedOps);

using Tensors = std::vector<at::Tensor>;
using Op = std::function<at::Tensor(const Tensors&)>;

Tensors with_gradients(const at::Tensor& result, const Tensors& inputs) {
  at::manual_seed(2);
  const at::Tensor slope = at::randn(result.sizes()).to(at::kBFloat16).to(result.scalar_type());
  Tensors all = torch::autograd::grad({result}, inputs, {slope});
  all.push_back(result);
  return all;
}

// The result and each gradient must be within one rounding to bf16.
void check(const Op& op, const std::vector<std::vector<int64_t>>& shapes) {
  at::manual_seed(1);
  Tensors narrow;
  Tensors wide;
  for (const auto& shape : shapes) {
    narrow.push_back(at::randn(shape).div(2).to(at::kBFloat16).requires_grad_());
    wide.push_back(narrow.back().detach().to(at::kFloat).requires_grad_());
  }
  force_widening(true);
  const ThreadState outer = enter_region(Dtype::bf16, Policy());
  const at::Tensor result = op(narrow);
  outer.restore();
  force_widening(std::nullopt);
  const Tensors actual = with_gradients(result, narrow);
  const Tensors expected = with_gradients(op(wide), wide);
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_LT(expected[i].sub(actual[i]).norm().div(expected[i].norm()).item<double>(), 0x1p-8)
        << "tensor " << i;
  }
}

TEST_P(FusedOps, CrossEntropy) {
  const at::Tensor targets = at::tensor({0, 2998, -100, 77}, at::kLong);
  check([&](const Tensors& t) { return at::cross_entropy_loss(t[0], targets, {}, 1, -100, 0.1); },
        {{4, 2999}});
}

TEST_P(FusedOps, Norms) {
  check([](const Tensors& t) { return at::layer_norm(t[0], {37}, t[1], t[2]); },
        {{101, 37}, {37}, {37}});
  check([](const Tensors& t) { return at::rms_norm(t[0], {37}, t[1]); }, {{101, 37}, {37}});
}

TEST_P(FusedOps, Attention) {
  check(
      [](const Tensors& t) {
        return at::scaled_dot_product_attention(t[0], t[1], t[2], {}, 0, /*is_causal=*/true);
      },
      {{2, 2, 75, 13}, {2, 2, 75, 13}, {2, 2, 75, 13}});
}

TEST_P(FusedOps, Recurrences) {
  check(
      [](const Tensors& t) {
        return std::get<0>(
            at::lstm(t[0], {t[1], t[2]}, {t[3], t[4]}, false, 1, 0, true, false, false));
      },
      {{6, 3, 5}, {1, 3, 19}, {1, 3, 19}, {76, 5}, {76, 19}});
  check(
      [](const Tensors& t) {
        return std::get<0>(at::gru(t[0], t[1], {t[2], t[3]}, false, 1, 0, true, false, false));
      },
      {{6, 3, 5}, {1, 3, 19}, {57, 5}, {57, 19}});
}

TEST_P(FusedOps, Convolutions) {
  check([](const Tensors& t) { return at::conv2d(t[0], t[1], t[2], 1, 1); },
        {{3, 35, 21, 19}, {37, 35, 3, 3}, {37}});
  check([](const Tensors& t) { return at::conv2d(t[0], t[1], t[2], 2, 1, 1, 35); },
        {{3, 35, 21, 19}, {35, 1, 3, 3}, {35}});
}

TEST_P(FusedOps, DropoutKeepsItsShare) {
  const ThreadState outer = enter_region(Dtype::bf16, Policy());
  const at::Tensor result = at::dropout(at::ones({999, 1001}), 0.75, /*train=*/true);
  outer.restore();
  EXPECT_TRUE(result.eq(0).logical_or(result.eq(4)).all().item<bool>());
  EXPECT_NEAR(result.mean().item<double>(), 1, 0.01);  // Six standard deviations.
}

}  // namespace
}  // namespace mezzo::kernels
