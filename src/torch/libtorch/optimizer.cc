#include <torch/nn/modules/embedding.h>

#include <unordered_map>

#include "mezzo/torch.h"
#include "torch/cast/region.h"
#include "torch/libtorch/checkpoint.h"
#include "torch/libtorch/optimizer_view.h"
#include "torch/step/preparation.h"

namespace mezzo {
namespace {

// "torch::nn::LayerNormImpl" is a LayerNorm.
std::string class_name(const torch::nn::Module& module) {
  std::string name = module.name();
  name.erase(0, name.rfind(':') + 1);
  if (name.ends_with("Impl")) name.resize(name.size() - 4);
  return name;
}

bool has_sparse_gradients(const torch::nn::Module& module) {
  if (const auto* table = module.as<torch::nn::EmbeddingImpl>()) return table->options.sparse();
  const auto* bag = module.as<torch::nn::EmbeddingBagImpl>();
  return bag != nullptr && bag->options.sparse();
}

// Module::named_modules needs the root to be held by a shared_ptr.
template <class Visit>
void for_each_module(const torch::nn::Module& module, const std::string& prefix,
                     const Visit& visit) {
  visit(module, prefix);
  for (const auto& child : module.named_children()) {
    for_each_module(*child.value(), prefix + child.key() + ".", visit);
  }
}

}  // namespace

class Optimizer::Impl {
 public:
  Impl(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const Options& options)
      : model(&model), optimizer(&optimizer), options(options) {
    validate(options);
    std::vector<ParameterUse> uses;
    for_each_module(model, "", [&](const torch::nn::Module& module, const std::string& prefix) {
      for (const auto& item : module.named_parameters(/*recurse=*/false)) {
        if (!item.value().defined()) continue;
        uses.push_back({.parameter = parameter_of(item.value()),
                        .classes = {class_name(module)},
                        .path = prefix + item.key(),
                        .sparse = has_sparse_gradients(module)});
      }
    });
    require_overlap();
    control = std::make_shared<StepControl>(options, 1);
    Retyping retyping;
    try {
      convert_weights(uses, options, retyping);
      for (const ParameterUse& use : uses) use.parameter->follow_weight();
      control->add_backup(backup);
      synchronize();
    } catch (...) {
      retyping.undo();
      throw;
    }
    retyping.commit();
  }

  const std::shared_ptr<Parameter>& parameter_of(const at::Tensor& weight) {
    std::shared_ptr<Parameter>& parameter = parameters_[weight.unsafeGetTensorImpl()];
    if (!parameter) parameter = std::make_shared<Parameter>(weight, options.level != Level::O3);
    return parameter;
  }

  // Groups may have been added, and weights thawed, since the last call.
  StepControl& synchronize() {
    Parameters held;
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& weight : group.params()) held.push_back(parameter_of(weight));
    }
    control->set_parameters(0, std::move(held));
    return *control;
  }

  torch::nn::Module* model;
  torch::optim::Optimizer* optimizer;
  Options options;
  std::shared_ptr<StepControl> control;
  std::shared_ptr<BufferBackup> backup = std::make_shared<BufferBackup>();

 private:
  void require_overlap() const {
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& weight : group.params()) {
        if (parameters_.contains(weight.unsafeGetTensorImpl())) return;
      }
    }
    throw InputError(
        "the optimizer holds none of this model's parameters; make it from model.parameters()");
  }

  std::unordered_map<const void*, std::shared_ptr<Parameter>> parameters_;
};

Optimizer::Optimizer(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                     const Options& options)
    : impl_(std::make_unique<Impl>(model, optimizer, options)) {}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Autocast Optimizer::autocast(const std::string& scope) {
  if (current_region() == nullptr && at::GradMode::is_enabled()) {
    impl_->synchronize();
    std::vector<BufferBackup::Buffer> buffers;
    for_each_module(*impl_->model, "", [&](const torch::nn::Module& module, const std::string&) {
      if (!module.is_training()) return;
      for (const auto& item : module.named_buffers(/*recurse=*/false)) {
        buffers.push_back({.module = &module, .name = item.key(), .tensor = item.value()});
      }
    });
    impl_->backup->snapshot(buffers);
  }
  const Options& options = impl_->options;
  return Autocast(
      enter_model({.dtype = options.level == Level::O0 ? Dtype::fp32 : options.dtype,
                   .policy = options.policy,
                   .scope = scope,
                   .infers = !impl_->model->is_training() && !at::GradMode::is_enabled()}));
}

torch::Tensor Optimizer::scale(const torch::Tensor& loss) {
  impl_->synchronize();
  return scale_loss(loss, std::span(&impl_->control, 1));
}

Stats Optimizer::step(const torch::optim::Optimizer::LossClosure& closure) {
  take_step(*impl_->optimizer, impl_->synchronize(), closure);
  return stats();
}

void Optimizer::zero_grad(bool set_to_none) {
  impl_->optimizer->zero_grad(set_to_none);
  impl_->synchronize().forget_gradients(0);
}

std::vector<torch::Tensor> Optimizer::master_params() {
  return impl_->synchronize().master_params(0);
}

torch::OrderedDict<std::string, torch::Tensor> Optimizer::fp32_state_dict() const {
  torch::OrderedDict<std::string, torch::Tensor> state;
  std::unordered_map<const void*, at::Tensor> values;  // Keeps ties.
  for (const auto& item : impl_->model->named_parameters()) {
    at::Tensor& value = values[item.value().unsafeGetTensorImpl()];
    if (!value.defined()) value = impl_->parameter_of(item.value())->master().value().clone();
    state.insert(item.key(), value);
  }
  for (const auto& item : impl_->model->named_buffers()) {
    state.insert(item.key(), item.value().clone());
  }
  return state;
}

Stats Optimizer::stats() const { return impl_->control->stats(); }

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const Optimizer& optimizer) {
  save_checkpoint(archive, *optimizer.impl_->optimizer, optimizer.impl_->synchronize());
  return archive;
}

torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           Optimizer& optimizer) {
  load_checkpoint(archive, *optimizer.impl_->optimizer, optimizer.impl_->synchronize());
  return archive;
}

}  // namespace mezzo
