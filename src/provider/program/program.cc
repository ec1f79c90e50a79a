#include "provider/program/program.h"

#include <algorithm>

#include "mezzo/error.h"
#include "provider/ops/integers.h"

namespace mezzo::provider {
namespace {

// Such as a scale that follows from a shape. As a known number it costs a run nothing.
bool is_small_and_known(const Tensor& tensor) {
  return tensor.type == Element::other ||
         (tensor.buffer && is_known(tensor) && count_of(tensor.shape) <= 4096);
}

class Planning {
 public:
  Planning(const Program& program, Plan& plan)
      : program_(program), plan_(plan), planner_(plan), homes_(program.homes) {}

  void run(std::span<const Input> inputs) && {
    plan_.inputs.resize(inputs.size());
    plan_.outputs.resize(program_.outputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& [id, type] = program_.inputs[i];
      plan_.inputs[i].shape.assign(inputs[i].shape.begin(), inputs[i].shape.end());
      if (id) home(*id) = planner_.input(plan_.inputs[i], type, inputs[i].data);
    }
    for (std::size_t number = 0; number < program_.steps.size(); ++number) take_step(number);
    for (const Variable& variable : program_.variables) {
      if (variable.output && variable.constant) deliver(*variable.constant, *variable.output);
    }
  }

 private:
  Tensor& home(std::size_t id) { return homes_[program_.variables[id].home]; }

  void take_step(std::size_t number) {
    const Step& step = program_.steps[number];
    Call call = call_of(planner_, step);
    for (const Operand& id : step.inputs) {
      const Tensor* constant = id ? program_.variables[*id].constant.get() : nullptr;
      id ? call.inputs.emplace_back(constant != nullptr ? *constant : home(*id))
         : call.inputs.emplace_back();
    }
    // Before the step, so that it is alone with what it reads last.
    for (const Operand& id : step.inputs) release(id, number, false);
    planner_.at_once = step.at_once || std::ranges::all_of(call.inputs, is_small_and_known);
    plan_step(step, call);
    planner_.at_once = false;
    for (const Operand& id : step.inputs) release(id, number, true);
    for (std::size_t i = 0; i < step.outputs.size(); ++i) {
      if (const Operand id = step.outputs[i]) home(*id) = std::move(call.outputs[i]);
      release(step.outputs[i], number, true);
    }
  }

  // Its shape stays.
  void release(Operand id, std::size_t number, bool delivers) {
    if (!id) return;
    const Variable& variable = program_.variables[*id];
    if (variable.last_step != number || variable.constant || (variable.output && !delivers)) return;
    if (variable.output && home(*id).buffer) {
      Tensor tensor = home(*id);
      home(*id).buffer.reset();
      deliver(std::move(tensor), *variable.output);
    }
    home(*id).buffer.reset();
  }

  // A tensor that fills a slot of the workspace gets the output's memory in its place.
  void deliver(Tensor tensor, std::size_t output) {
    const Order order = row_major(tensor.rank());
    const Buffer& buffer = *tensor.buffer;
    const bool is_free = buffer.fusion || (buffer.slot != nullptr && buffer.slot->offset);
    if (!is_free || !is_whole(tensor) || !is_dense(tensor, order)) {
      Tensor result = planner_.allocate(tensor.type, tensor.shape, order);
      copy(planner_, std::move(tensor), result);
      tensor = std::move(result);
    }
    plan_.outputs[output] = planner_.output(tensor);
  }

  const Program& program_;
  Plan& plan_;
  Planner planner_;
  std::vector<Tensor> homes_;
};

}  // namespace

Call call_of(Planner& planner, const Step& step) {
  return {.planner = planner,
          .attributes = step.attributes,
          .packs = step.packs,
          .types = {step.types.data(), step.types.size()}};
}

void plan_step(const Step& step, Call& call) {
  Planner& planner = call.planner;
  try {
    step.op->plan(call);
    call.inputs.clear();
    call.outputs.resize(step.types.size());
    for (std::size_t i = 0; i < step.types.size(); ++i) {
      Tensor& output = call.outputs[i];
      if (output.type != step.types[i])
        output = call.wants(i) ? converted(planner, std::move(output), step.types[i]) : Tensor();
      if (planner.at_once && output.buffer && output.buffer->fusion) planner.read(output);
    }
  } catch (const InputError& error) {
    throw InputError(step.label + ": " + error.what() + "; check the shapes of the inputs");
  }
}

std::unique_ptr<Plan> make_plan(const Program& program, std::span<const Input> inputs) {
  auto plan = std::make_unique<Plan>();
  Planning(program, *plan).run(inputs);
  lay_out(*plan);
  return plan;
}

}  // namespace mezzo::provider
