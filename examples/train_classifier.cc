// Trains a classifier on three spirals in bf16 with LibTorch, stops half-way, and resumes from a
// checkpoint. Exits with 1 if the model has not learnt them.

#include <mezzo/torch.h>
#include <torch/torch.h>

#include <exception>
#include <iostream>
#include <sstream>

namespace {

constexpr int kClasses = 3;
constexpr int kSteps = 300;

struct Batch {
  torch::Tensor points;
  torch::Tensor labels;
};

Batch draw_spirals(int64_t count) {
  const torch::Tensor labels = torch::randint(kClasses, {count}, torch::kLong);
  const torch::Tensor radius = 0.1 + torch::rand({count});
  const torch::Tensor angle =
      5 * radius + labels * (6.2832 / kClasses) + 0.2 * torch::randn({count});
  return {.points = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1),
          .labels = labels};
}

torch::nn::Sequential make_model() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Linear(2, 64), nn::GELU(), nn::LayerNorm(nn::LayerNormOptions({64})),
                        nn::Linear(64, 64), nn::GELU(), nn::Linear(64, kClasses));
}

void train(torch::nn::Sequential& model, mezzo::Optimizer& optimizer, int first, int last) {
  for (int step = first; step <= last; ++step) {
    const Batch batch = draw_spirals(256);
    const torch::Tensor loss = [&] {
      const auto region = optimizer.autocast();
      return torch::nn::functional::cross_entropy(model->forward(batch.points), batch.labels);
    }();
    optimizer.scale(loss).backward();
    const mezzo::Stats stats = optimizer.step();
    optimizer.zero_grad();
    if (step % 50 == 0) {
      std::cout << "step " << step << "  loss " << loss.item<float>() << "  gradient norm "
                << stats.grad_norm << "\n";
    }
  }
}

double run() {
  const mezzo::Options options = {
      .level = mezzo::Level::O2, .dtype = mezzo::Dtype::bf16, .max_grad_norm = 1.0};
  std::stringstream model_file;
  std::stringstream optimizer_file;
  {
    torch::nn::Sequential model = make_model();
    torch::optim::AdamW adamw(model->parameters(), 1e-2);
    mezzo::Optimizer optimizer(*model, adamw, options);
    train(model, optimizer, 1, kSteps / 2);
    torch::save(model, model_file);
    torch::save(optimizer, optimizer_file);
  }
  torch::nn::Sequential model = make_model();
  torch::optim::AdamW adamw(model->parameters(), 1e-2);
  mezzo::Optimizer optimizer(*model, adamw, options);
  torch::load(model, model_file);
  torch::load(optimizer, optimizer_file);
  train(model, optimizer, (kSteps / 2) + 1, kSteps);

  const torch::NoGradGuard no_grad;
  const auto region = optimizer.autocast();
  const Batch test = draw_spirals(2000);
  return model->forward(test.points)
      .argmax(1)
      .eq(test.labels)
      .to(torch::kFloat)
      .mean()
      .item<double>();
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  const double accuracy = run();
  std::cout << "accuracy " << accuracy << "\n";
  return accuracy > 0.97 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
