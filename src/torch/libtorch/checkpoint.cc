#include "torch/libtorch/checkpoint.h"

#include <torch/serialize/archive.h>

#include <string>

#include "mezzo/error.h"
#include "torch/libtorch/optimizer_view.h"
#include "torch/step/restoration.h"

namespace mezzo {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

struct Extras {
  StepControl::State state;
  std::vector<at::Tensor> storage;
};

std::string master_key(size_t index) { return "master/" + std::to_string(index); }

std::string scales_key(size_t index, std::string_view name) {
  return c10::str("scales/", index, "/", name);
}

// Calls `visit` with the number of the parameter, its state and the name of each of its moments.
void for_each_moment(auto& states, const Parameters& parameters, const auto& visit) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto found = states.find(parameters[i]->weight().unsafeGetTensorImpl());
    if (found == states.end()) continue;
    for (const auto& field : fields_of(*found->second).moments)
      visit(i, found->second, field.first);
  }
}

void require_shape(const at::Tensor& stored, const at::Tensor& weight, size_t index) {
  if (!stored.defined() || stored.sizes() == weight.sizes()) return;
  throw InputError(c10::str("in the checkpoint parameter ", index, " has shape ", stored.sizes(),
                            ", but here it has ", weight.sizes(),
                            "; load it into the model that it was saved from"));
}

std::optional<Extras> read_extras(InputArchive& archive, const Parameters& parameters) {
  InputArchive own;
  if (!archive.try_read("mezzo", own)) return std::nullopt;
  const auto read = [&](const char* key) {
    c10::IValue value;
    own.read(key, value);
    return value;
  };
  require_checkpoint_version(read("version").toInt());
  Extras extras = {.storage = std::vector<at::Tensor>(parameters.size())};
  extras.state.for_each_field(
      [&]<class T>(const char* key, T& field) { field = read(key).template to<T>(); });
  validate(extras.state.scaler);
  for (size_t i = 0; i < parameters.size(); ++i) {
    own.try_read(master_key(i), extras.storage[i], /*is_buffer=*/true);
    require_shape(extras.storage[i], parameters[i]->weight(), i);
  }
  return extras;
}

// Checks the state that LibTorch has loaded, and gives 8-bit moments their scales.
void finish_state(InputArchive& archive, torch::optim::Optimizer& optimizer,
                  const Parameters& parameters) {
  InputArchive own;
  archive.try_read("mezzo", own);
  for_each_moment(optimizer.state(), parameters, [&](size_t i, auto& state, std::string_view name) {
    StoredMoment moment = read_moment(*state, name);
    require_shape(moment.values, parameters[i]->weight(), i);
    if (!moment.values.defined() || moment.values.scalar_type() != at::kByte) return;
    if (!own.try_read(scales_key(i, name), moment.scales, /*is_buffer=*/true)) {
      throw InputError(
          "the checkpoint has 8-bit moments without their scales; save the mezzo::Optimizer, and "
          "not the optimizer that it wraps");
    }
    require_intact_codes(name, moment);
    write_moment(state, name, moment);
  });
}

void load_optimizer(InputArchive& archive, torch::optim::Optimizer& optimizer,
                    const Parameters& parameters) {
  const std::vector<torch::optim::OptimizerParamGroup> groups = optimizer.param_groups();
  auto state = std::exchange(optimizer.state(), {});
  const auto undo = [&] {
    optimizer.state() = std::move(state);
    for (size_t i = 0; i < groups.size(); ++i) {
      optimizer.param_groups()[i].set_options(groups[i].options().clone());
    }
  };
  try {
    optimizer.load(archive);
    finish_state(archive, optimizer, parameters);
  } catch (const c10::Error& error) {
    undo();
    throw InputError(c10::str("the checkpoint does not fit this optimizer (",
                              error.what_without_backtrace(),
                              "); load it into the kind of optimizer that it was saved from"));
  } catch (...) {
    undo();
    throw;
  }
}

}  // namespace

void save_checkpoint(OutputArchive& archive, const torch::optim::Optimizer& optimizer,
                     StepControl& control) {
  optimizer.save(archive);
  OutputArchive own(archive.compilation_unit());
  own.write("version", c10::IValue(kCheckpointVersion));
  control.state().for_each_field(
      [&](const char* key, auto field) { own.write(key, c10::IValue(field)); });
  const Parameters& parameters = control.parameters(0);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor storage = parameters[i]->master().storage();
    if (storage.defined()) own.write(master_key(i), storage, /*is_buffer=*/true);
  }
  for_each_moment(optimizer.state(), parameters, [&](size_t i, auto& state, std::string_view name) {
    const at::Tensor scales = read_moment(*state, name).scales;
    if (scales.defined()) own.write(scales_key(i, name), scales, /*is_buffer=*/true);
  });
  archive.write("mezzo", own);
}

void load_checkpoint(InputArchive& archive, torch::optim::Optimizer& optimizer,
                     StepControl& control) {
  const Parameters& parameters = control.parameters(0);
  const std::optional<Extras> extras = read_extras(archive, parameters);
  Restoration restoration;
  for (size_t i = 0; extras && i < parameters.size(); ++i) {
    if (extras->storage[i].defined()) restoration.add(parameters[i], extras->storage[i]);
  }
  load_optimizer(archive, optimizer, parameters);
  if (extras) restoration.finish(control, extras->state);
}

}  // namespace mezzo
