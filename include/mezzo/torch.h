#pragma once

// Mixed-precision training with LibTorch. docs/libtorch.md is the guide.

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <memory>
#include <string>
#include <vector>

#include "mezzo/allocator.h"
#include "mezzo/error.h"
#include "mezzo/options.h"

namespace mezzo {

class ThreadState;

// While it lives, ops on this thread are cast by the policy. `scope` is the module path that the
// policy's scope rules see.
class [[nodiscard]] Autocast {
 public:
  explicit Autocast(Dtype dtype, const Policy& policy = {}, const std::string& scope = {});
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  friend class Fp32;
  friend class Optimizer;
  explicit Autocast(const ThreadState& outer);

  std::unique_ptr<ThreadState> outer_;
};

// While it lives, ops on this thread compute in fp32.
class [[nodiscard]] Fp32 {
 public:
  Fp32();

 private:
  Autocast region_;
};

// Trains `model` through `optimizer`, both of which it changes in place and must not outlive.
// Schedulers keep working on `optimizer` itself.
class Optimizer {
 public:
  // Throws InputError, and has then changed neither.
  Optimizer(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
            const Options& options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  // The region for a forward pass, or for the part of it at the module path `scope`.
  Autocast autocast(const std::string& scope = {});

  // The loss to call `backward` on.
  [[nodiscard]] torch::Tensor scale(const torch::Tensor& loss);

  // Updates the weights, unless a gradient is not finite. A closure, which LBFGS needs, clears the
  // gradients, calls `scale(loss).backward()` and returns the loss.
  Stats step(const torch::optim::Optimizer::LossClosure& closure = nullptr);

  void zero_grad(bool set_to_none = true);

  // Tensors whose grad() are the true gradients, until the next backward pass or step.
  std::vector<torch::Tensor> master_params();

  // The model's parameters, as their exact fp32 masters, and its buffers.
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> fp32_state_dict() const;

  [[nodiscard]] Stats stats() const;

  // For torch::save and torch::load. The checkpoint of a plain optimizer loads too.
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const Optimizer& optimizer);
  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    Optimizer& optimizer);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace mezzo
