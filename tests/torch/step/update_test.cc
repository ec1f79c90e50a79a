// The update kernel on every SIMD target, against LibTorch's optimizers in fp32.

#include "kernels/step/update.h"

#include <gmock/gmock.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "../../kernels/targets.h"
#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo::kernels {
namespace {

namespace optim = torch::optim;

MEZZO_ON_EVERY_TARGET(FusedUpdate);

constexpr int64_t kSize = kChunkSize + 37;
constexpr int kSteps = 8;

std::unique_ptr<optim::Optimizer> oracle_for(const UpdateRule& rule, const at::Tensor& weight) {
  const std::vector weights = {weight};
  if (const auto* sgd = std::get_if<Sgd>(&rule)) {
    return std::make_unique<optim::SGD>(weights, optim::SGDOptions(sgd->lr)
                                                     .momentum(sgd->momentum)
                                                     .dampening(sgd->dampening)
                                                     .weight_decay(sgd->weight_decay)
                                                     .nesterov(sgd->nesterov));
  }
  if (const auto* r = std::get_if<Adagrad>(&rule)) {
    return std::make_unique<optim::Adagrad>(
        weights, optim::AdagradOptions(r->lr).lr_decay(r->lr_decay).weight_decay(r->weight_decay));
  }
  if (const auto* r = std::get_if<RmsProp>(&rule)) {
    return std::make_unique<optim::RMSprop>(weights, optim::RMSpropOptions(r->lr)
                                                         .alpha(r->alpha)
                                                         .weight_decay(r->weight_decay)
                                                         .momentum(r->momentum)
                                                         .centered(r->centered));
  }
  const Adam& adam = std::get<Adam>(rule);
  const auto configured = [&](auto options) {
    return options.betas({adam.beta1, adam.beta2})
        .eps(adam.eps)
        .weight_decay(adam.weight_decay)
        .amsgrad(adam.amsgrad);
  };
  if (adam.decoupled_weight_decay) {
    return std::make_unique<optim::AdamW>(weights, configured(optim::AdamWOptions(adam.lr)));
  }
  return std::make_unique<optim::Adam>(weights, configured(optim::AdamOptions(adam.lr)));
}

struct Storage {
  Dtype weights;
  bool has_master;
  Dtype gradients;
  StateDtype moments = StateDtype::fp32;
};

struct Outcome {
  at::Tensor start;
  at::Tensor expected;
  at::Tensor master;
  at::Tensor visible;
};

Outcome train(const UpdateRule& rule, const Storage& storage, size_t threads = 2) {
  at::manual_seed(1);
  const at::ScalarType type = scalar_type(storage.weights);
  const at::Tensor start = at::randn({kSize}).to(type).to(at::kFloat);
  const at::Tensor expected = start.clone().requires_grad_();
  const auto oracle = oracle_for(rule, expected);
  const bool maximize = std::visit([](const auto& r) { return r.maximize; }, rule);
  const at::Tensor visible = start.to(type, /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor hidden = at::zeros({kSize});
  const at::Tensor moments = at::zeros({3, kSize});  // Room enough for any type.
  const at::Tensor scales = at::zeros({2, kSize});
  const Weights weights = {.visible = mutable_span(visible),
                           .master = storage.has_master ? hidden.data_ptr() : nullptr};
  for (int step = 1; step <= kSteps; ++step) {
    // Away from zero, where Adam's direction turns on the last bit. Shrinking, for amsgrad.
    const at::Tensor scaled =
        ((2 + at::rand({kSize})) * (512 / step)).to(scalar_type(storage.gradients));
    expected.mutable_grad() = scaled.to(at::kFloat) / (maximize ? -128 : 128);
    oracle->step();
    const Update update = {
        .rule = rule,
        .weights = weights,
        .gradient = {.values = const_span(scaled), .multiplier = 1.0 / 128},
        .moments = {moments[0].data_ptr(), moments[1].data_ptr(), moments[2].data_ptr()},
        .moment_type = storage.moments,
        .scales = {scales[0].data_ptr<float>(), scales[1].data_ptr<float>()},
        .step = step,
        .noise_key = noise_key(step, 0)};
    apply_updates(std::span(&update, 1), real_threads(threads));
  }
  const at::Tensor master = at::empty({kSize});
  copy_master({.weights = weights, .values = master.data_ptr<float>()}, {});
  return {.start = start, .expected = expected.detach(), .master = master, .visible = visible};
}

std::vector<UpdateRule> all_rules() {
  return {
      Sgd{.lr = 0.01},
      Sgd{.lr = 0.01, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1},
      Sgd{.lr = 0.01, .momentum = 0.8, .nesterov = true, .maximize = true},
      Adam{.lr = 0.01},
      Adam{
          .lr = 0.01, .beta1 = 0.8, .beta2 = 0.5, .eps = 0.1, .weight_decay = 0.1, .amsgrad = true},
      Adam{.lr = 0.01, .weight_decay = 0.3, .decoupled_weight_decay = true, .maximize = true},
      Adagrad{.lr = 0.01},
      Adagrad{.lr = 0.01, .lr_decay = 0.2, .weight_decay = 0.1, .maximize = true},
      RmsProp{.lr = 0.001},
      RmsProp{.lr = 0.001, .alpha = 0.9, .weight_decay = 0.1, .momentum = 0.8, .centered = true}};
}

TEST_P(FusedUpdate, MastersFollowTheFp32Optimizer) {
  using enum Dtype;
  for (const UpdateRule& rule : all_rules()) {
    for (const Storage& storage :
         std::vector<Storage>{{.weights = fp32, .has_master = false, .gradients = fp32},
                              {.weights = bf16, .has_master = true, .gradients = bf16},
                              {.weights = bf16, .has_master = true, .gradients = fp32},
                              {.weights = fp16, .has_master = true, .gradients = fp16},
                              {.weights = fp16, .has_master = true, .gradients = fp32}}) {
      const Outcome outcome = train(rule, storage);
      EXPECT_TRUE(outcome.master.allclose(outcome.expected, 1e-6, 1e-6));
      EXPECT_TRUE(outcome.visible.to(at::kFloat).allclose(outcome.master, 0x1p-8, 1e-7));
    }
  }
}

TEST_P(FusedUpdate, WithoutMastersWeightsFollowItOnAverage) {
  for (const UpdateRule& rule : all_rules()) {
    for (const Dtype dtype : {Dtype::bf16, Dtype::fp16}) {
      const Outcome outcome = train(
          rule,
          {.weights = dtype, .has_master = false, .gradients = dtype, .moments = StateDtype::bf16});
      const auto moved = (outcome.expected - outcome.start).mean().item<double>();
      EXPECT_NEAR((outcome.master - outcome.start).mean().item<double>(), moved,
                  2e-3 * std::abs(moved));
    }
  }
}

TEST_P(FusedUpdate, WithMomentsIn8BitsEachWeightFollowsItRoughlyAndTheirMeanClosely) {
  using enum Dtype;
  for (const UpdateRule& rule : all_rules()) {
    if (bearable_type(rule, StateDtype::int8) != StateDtype::int8) continue;
    for (const Dtype dtype : {fp32, bf16, fp16}) {
      const Outcome outcome = train(rule, {.weights = dtype,
                                           .has_master = dtype != fp32,
                                           .gradients = dtype,
                                           .moments = StateDtype::int8});
      // Against the mean move, since weight decay all but cancels that of some weights.
      const at::Tensor error =
          (outcome.master - outcome.expected) / (outcome.expected - outcome.start).mean();
      EXPECT_NEAR(error.mean().item<double>(), 0, 2e-3);
      EXPECT_LT(error.abs().max().item<double>(), 0.25);  // Two levels.
    }
  }
}

TEST_P(FusedUpdate, ResultsDoNotDependOnTheThreads) {
  for (const StateDtype moments : {StateDtype::bf16, StateDtype::int8}) {
    const Storage storage = {
        .weights = Dtype::bf16, .has_master = false, .gradients = Dtype::bf16, .moments = moments};
    EXPECT_TRUE(train(Adam{.lr = 0.01}, storage, 1)
                    .visible.equal(train(Adam{.lr = 0.01}, storage, 3).visible));
  }
}

// The warning, or nothing if they pass.
std::string fault_of(const StepKernels& candidates) {
  struct : c10::WarningHandler {
    void process(const c10::Warning& warning) override { message = warning.msg(); }
    std::string message;
  } handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  const bool passed = passes_self_test(at::kCPU, candidates);
  EXPECT_EQ(passed, handler.message.empty());
  return handler.message;
}

TEST(TheSelfTestOfADevice, PassesRightKernelsAndWarnsOfOthers) {
  using testing::HasSubstr;
  const auto [scan, run] = step_kernels(at::kCPU);
  EXPECT_EQ(fault_of({.scan = scan, .run = run}), "");
  for (size_t kind = 0; kind < std::variant_size_v<Jobs>; ++kind) {
    const auto only_half = [&](const Jobs& jobs) {
      std::visit([&](auto all) { run(jobs.index() == kind ? all.first(all.size() / 2) : all); },
                 jobs);
    };
    EXPECT_THAT(fault_of({.scan = scan, .run = only_half}), HasSubstr("on cpu (their results"))
        << kind;
  }
  for (const double factor : {1.001, std::nan("")}) {
    const auto wrong = [&](auto gradients) { return scan(gradients) * factor; };
    EXPECT_THAT(fault_of({.scan = wrong, .run = run}), HasSubstr("differ"));
  }
  const auto refused = [](const Jobs& /*jobs*/) { throw std::runtime_error("the driver is old"); };
  EXPECT_THAT(fault_of({.scan = scan, .run = refused}), HasSubstr("(the driver is old)"));
}

}  // namespace
}  // namespace mezzo::kernels
