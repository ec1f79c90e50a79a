#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <sstream>

#include "mezzo/torch.h"

namespace mezzo {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using testing::HasSubstr;
using testing::ThrowsMessage;

using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(std::vector<at::Tensor>)>;

template <class Type, class TypeOptions>
MakeOptimizer maker(const TypeOptions& options) {
  return [=](const std::vector<at::Tensor>& weights) {
    return std::make_unique<Type>(weights, options);
  };
}

nn::Sequential make_model(int64_t width = 8) {
  torch::manual_seed(0);
  nn::Sequential model(nn::Linear(4, width), nn::BatchNorm1d(width), nn::Tanh(),
                       nn::Linear(width, 2));
  return model;
}

struct Training {
  explicit Training(const Options& options, int64_t width = 8,
                    const MakeOptimizer& make = maker<optim::AdamW>(optim::AdamWOptions(1e-2)))
      : model(make_model(width)),
        inner(make(model->parameters())),
        optimizer(*model, *inner, options) {}

  at::Tensor backward(int seed, double gain = 1) {
    torch::manual_seed(seed);
    const at::Tensor x = torch::randn({16, 4});
    const at::Tensor loss = [&] {
      const auto region = optimizer.autocast();
      return torch::mse_loss(model->forward(x * gain), x.slice(1, 0, 2));
    }();
    optimizer.zero_grad();
    optimizer.scale(loss).backward();
    return loss;
  }

  Stats step(int seed, double gain = 1) {
    backward(seed, gain);
    return optimizer.step();
  }

  nn::Sequential model;
  std::unique_ptr<optim::Optimizer> inner;
  Optimizer optimizer;
};

using State = torch::OrderedDict<std::string, at::Tensor>;

void expect_equal(const State& a, const State& b) {
  for (const auto& item : a) EXPECT_TRUE(item.value().equal(b[item.key()])) << item.key();
}

TEST(Masters, TakeEditsThatAreTooSmallForTheWeight) {
  const Training training({});
  const at::NoGradGuard no_grad;
  training.model->parameters()[0].mul_(1 - 1e-5);
  EXPECT_TRUE(training.optimizer.fp32_state_dict()["0.weight"].equal(
      make_model()->parameters()[0].mul(1 - 1e-5)));
}

TEST(Regions, NestAndEndWithTheirScope) {
  const at::Tensor x = torch::ones({2, 2});
  {
    const Autocast bf16(Dtype::bf16);
    {
      const Autocast fp16(Dtype::fp16);
      EXPECT_EQ(x.mm(x).scalar_type(), at::kHalf);
      const Fp32 fp32;
      EXPECT_EQ(x.to(at::kHalf).mm(x).scalar_type(), at::kFloat);
    }
    EXPECT_EQ(x.mm(x).scalar_type(), at::kBFloat16);
  }
  EXPECT_EQ(x.mm(x).scalar_type(), at::kFloat);
}

TEST(Optimizer, AScopeRuleReachesWeightsAndTheOpsInAGuardThatNamesIt) {
  Training run({.policy = Policy::parse("[[rule]]\nscope = '3'\nclass = 'fp32'")});
  const auto weights = run.model->named_parameters();
  EXPECT_EQ(weights["0.weight"].scalar_type(), at::kBFloat16);
  EXPECT_EQ(weights["1.weight"].scalar_type(), at::kFloat);
  EXPECT_EQ(weights["3.weight"].scalar_type(), at::kFloat);
  const auto head = [&](const std::string& scope) {
    const auto region = run.optimizer.autocast(scope);
    return torch::linear(torch::ones({1, 8}), weights["3.weight"]).scalar_type();
  };
  EXPECT_EQ(head("3"), at::kFloat);
  EXPECT_EQ(head(""), at::kBFloat16);
}

// The fp32 twin is handed the same true gradients, so only the step is compared.
TEST(Optimizer, MastersFollowEachOfLibTorchsOptimizers) {
  for (const MakeOptimizer& make :
       {maker<optim::SGD>(optim::SGDOptions(0.1)),
        maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.1)),
        maker<optim::Adam>(optim::AdamOptions(1e-2).amsgrad(true).weight_decay(0.1)),
        maker<optim::AdamW>(optim::AdamWOptions(1e-2)),
        maker<optim::Adagrad>(optim::AdagradOptions(0.1)),
        maker<optim::RMSprop>(optim::RMSpropOptions(1e-2).momentum(0.5))}) {
    for (const Dtype dtype : {Dtype::bf16, Dtype::fp16}) {
      Training run({.dtype = dtype, .loss_scale = LossScale::fixed(64), .max_grad_norm = 0.5}, 8,
                   make);
      const std::vector<at::Tensor> twins = make_model()->parameters();
      const auto oracle = make(twins);
      for (int step = 0; step < 5; ++step) {
        run.backward(step);
        for (size_t i = 0; i < twins.size(); ++i) {
          twins[i].mutable_grad() = run.model->parameters()[i].grad().to(at::kFloat) / 64;
        }
        const double norm = nn::utils::clip_grad_norm_(twins, 0.5);
        oracle->step();
        EXPECT_NEAR(run.optimizer.step().grad_norm, norm, 1e-5 * norm);
      }
      const State state = run.optimizer.fp32_state_dict();
      for (size_t i = 0; i < twins.size(); ++i) {
        EXPECT_TRUE(state[i].value().allclose(twins[i], 1e-5, 1e-6)) << state[i].key();
      }
    }
  }
}

TEST(Optimizer, MasterParamsHoldTheTrueGradients) {
  Training plain({.level = Level::O0});
  Training scaled({.dtype = Dtype::fp16, .loss_scale = LossScale::fixed(1024)});
  plain.backward(0);
  scaled.backward(0);
  EXPECT_TRUE(scaled.optimizer.master_params()[0].grad().allclose(
      plain.model->parameters()[0].grad(), 0, 5e-3));
}

TEST(Optimizer, LbfgsConvergesAndAnOverflowUndoesItsStep) {
  Training run({}, 8, maker<optim::LBFGS>(optim::LBFGSOptions(0.5).max_iter(10)));
  const auto before = run.backward(0).item<double>();
  run.optimizer.step([&] { return run.backward(0); });
  EXPECT_LT(run.backward(0).item<double>(), before / 5);
  run.optimizer.step([&] { return run.backward(0); });
  const State state = run.optimizer.fp32_state_dict();
  int calls = 0;
  EXPECT_TRUE(run.optimizer.step([&] { return run.backward(1, ++calls < 3 ? 1 : NAN); }).skipped);
  expect_equal(state, run.optimizer.fp32_state_dict());
}

TEST(Optimizer, AnOverflowChangesNothingButTheScale) {
  Training run({.dtype = Dtype::fp16, .loss_scale = LossScale{.init_scale = 1024}});
  run.step(0);
  const State before = run.optimizer.fp32_state_dict();
  const Stats stats = run.step(1, 1e6);
  EXPECT_TRUE(stats.skipped);
  EXPECT_EQ(stats.loss_scale, 512);
  expect_equal(before, run.optimizer.fp32_state_dict());
}

TEST(Optimizer, AResumedRunEqualsTheUnbrokenOne) {
  for (const Options& options : std::vector<Options>{
           {},
           {.level = Level::O3},
           {.state_dtype = StateDtype::bf16},
           {.state_dtype = StateDtype::int8},
           {.dtype = Dtype::fp16, .loss_scale = LossScale{.growth_interval = 2}}}) {
    Training unbroken(options);
    for (int step = 0; step < 5; ++step) unbroken.step(step);
    std::stringstream model_file;
    std::stringstream optimizer_file;
    torch::save(unbroken.model, model_file);
    torch::save(unbroken.optimizer, optimizer_file);
    Training resumed(options);
    torch::load(resumed.model, model_file);
    torch::load(resumed.optimizer, optimizer_file);
    for (int step = 5; step < 10; ++step) {
      EXPECT_EQ(resumed.step(step).loss_scale, unbroken.step(step).loss_scale);
    }
    expect_equal(unbroken.optimizer.fp32_state_dict(), resumed.optimizer.fp32_state_dict());
  }
}

// Three AdamW steps of 1e-3 from weights of 1 with gradients of 1, after one overflow. Version 2
// has its moments in 8 bits.
void expect_to_resume_from(const char* fixture, StateDtype state_dtype, at::ScalarType stored) {
  nn::Linear model(nn::LinearOptions(2, 1).bias(false));
  optim::AdamW adamw(model->parameters());
  Optimizer optimizer(*model, adamw, {.loss_scale = LossScale{}, .state_dtype = state_dtype});
  nn::init::constant_(model->weight, 0.997);
  torch::load(optimizer, fixture);
  EXPECT_EQ(optimizer.stats().loss_scale, 32768);
  EXPECT_EQ(optimizer.stats().skipped_steps, 1);
  optimizer.scale(model->weight.sum()).backward();
  optimizer.step();
  EXPECT_NEAR(optimizer.fp32_state_dict()["weight"][0][0].item<double>(), 0.996, 1e-6);
  auto& state = dynamic_cast<optim::AdamWParamState&>(*adamw.state().begin()->second);
  EXPECT_EQ(state.exp_avg_sq().scalar_type(), stored);
}

TEST(Optimizer, EachCheckpointVersionOpensWholeWithEitherKindOfState) {
  for (const char* fixture :
       {MEZZO_FIXTURES "/libtorch_optimizer_v1.pt", MEZZO_FIXTURES "/libtorch_optimizer_v2.pt"}) {
    expect_to_resume_from(fixture, StateDtype::fp32, at::kFloat);
    expect_to_resume_from(fixture, StateDtype::int8, at::kByte);
  }
}

TEST(Optimizer, WithMomentsIn8BitsEachOptimizerTrainsAsWithFp32Ones) {
  for (const MakeOptimizer& make : {maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)),
                                    maker<optim::Adam>(optim::AdamOptions(1e-2)),
                                    maker<optim::Adagrad>(optim::AdagradOptions(0.1)),
                                    maker<optim::RMSprop>(optim::RMSpropOptions(1e-2))}) {
    Training wide({.level = Level::O0}, 99, make);
    Training coded({.level = Level::O0, .state_dtype = StateDtype::int8}, 99, make);
    for (int step = 0; step < 5; ++step) {
      wide.backward(step);
      for (size_t i = 0; i < wide.model->parameters().size(); ++i) {
        coded.model->parameters()[i].mutable_grad() = wide.model->parameters()[i].grad().clone();
      }
      wide.optimizer.step();
      coded.optimizer.step();
    }
    const at::Tensor expected = wide.model->parameters()[0];
    const auto error = (coded.model->parameters()[0] - expected).norm().item<double>();
    EXPECT_GT(error, 0);
    EXPECT_LT(error, 0.06 * (expected - make_model(99)->parameters()[0]).norm().item<double>());
  }
}

TEST(Optimizer, RefusesCodesThatWereSavedWithoutTheirScales) {
  Training run({.state_dtype = StateDtype::int8});
  run.step(0);
  std::stringstream inner;
  torch::save(*run.inner, inner);
  EXPECT_THAT([&] { torch::load(run.optimizer, inner); },
              ThrowsMessage<InputError>(HasSubstr("save the mezzo::Optimizer")));
}

TEST(Optimizer, ACheckpointOfAnotherShapeOrANewerFormatChangesNothing) {
  Training wide({}, 9);
  wide.step(0);
  std::stringstream ours;
  std::stringstream plain;
  std::stringstream newer;
  torch::save(wide.optimizer, ours);
  torch::save(*wide.inner, plain);
  torch::serialize::OutputArchive archive;
  torch::serialize::OutputArchive section(archive.compilation_unit());
  section.write("version", c10::IValue(3));
  archive.write("mezzo", section);
  archive.save_to(newer);

  Training run({});
  Training twin({});
  run.step(0);
  twin.step(0);
  EXPECT_THAT([&] { torch::load(run.optimizer, ours); },
              ThrowsMessage<InputError>(HasSubstr("shape")));
  EXPECT_THAT([&] { torch::load(run.optimizer, plain); },
              ThrowsMessage<InputError>(HasSubstr("shape")));
  EXPECT_THAT([&] { torch::load(run.optimizer, newer); },
              ThrowsMessage<InputError>(HasSubstr("upgrade")));
  run.step(1);
  twin.step(1);
  expect_equal(run.optimizer.fp32_state_dict(), twin.optimizer.fp32_state_dict());
}

TEST(Optimizer, RefusesAnotherModelsOptimizerAndBadOptions) {
  nn::Sequential model = make_model();
  optim::SGD foreign(make_model()->parameters(), 0.1);
  optim::SGD own(model->parameters(), 0.1);
  EXPECT_THROW(Optimizer(*model, foreign), InputError);
  EXPECT_THROW(Optimizer(*model, own, {.dtype = Dtype::fp32}), InputError);
  EXPECT_THROW(Optimizer(*model, own, {.max_grad_norm = -1}), InputError);
  EXPECT_EQ(model->parameters()[0].scalar_type(), at::kFloat);
}

TEST(Optimizer, RefusesToStepAfterAnUnscaledBackwardPassInFp16) {
  Training run({.dtype = Dtype::fp16});
  run.model->parameters()[0].sum().backward();
  EXPECT_THROW(run.optimizer.step(), TrainingError);
}

}  // namespace
}  // namespace mezzo
