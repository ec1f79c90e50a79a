#include "provider/program/builder.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

Tensor own_copy(const Tensor& dense) {
  Tensor tensor = allocate(loading_host(), dense.type, dense.shape, row_major(dense.rank()));
  const std::size_t bytes = count_of(dense.shape) * size_of(dense.type);
  if (bytes > 0) std::memcpy(tensor.data, dense.data, bytes);
  return tensor;
}

std::optional<std::size_t> place_of(const std::string& name, const std::vector<std::string>& list) {
  const auto found = std::ranges::find(list, name);
  return found == list.end() ? std::nullopt : std::optional<std::size_t>(found - list.begin());
}

// Returns which variables the other steps read.
std::vector<bool> drop_idle_steps(Program& program) {
  std::vector<bool> read(program.variables.size());
  const auto is_needed = [&](std::size_t id) { return read[id] || program.variables[id].output; };
  const auto is_idle = [&](const Step& step) {
    return std::ranges::none_of(step.outputs, is_needed);
  };
  for (const Step& step : program.steps | std::views::reverse) {
    if (is_idle(step)) continue;
    for (const std::size_t id : step.inputs) read[id] = true;
  }
  std::erase_if(program.steps, is_idle);
  return read;
}

}  // namespace

Builder::Builder(const Graph& graph, Weights& weights) : graph_(graph), weights_(weights) {
  for (const Value& value : graph.values) program_.variables.push_back({.type = value.type});
}

std::size_t Builder::input(std::size_t index) const {
  const Operand value = node_->input(index);
  if (!value) throw InputError("it lacks input " + std::to_string(index));
  return *value;
}

std::size_t Builder::uncast_input(std::size_t index) const {
  const Node* cast = graph_.producer(node_->input(index));
  const bool skips =
      cast != nullptr && cast->op == "Cast" && graph_.producer(cast->inputs[0]) == nullptr;
  return (skips ? cast->inputs[0] : std::nullopt).value_or(input(index));
}

std::optional<Tensor> Builder::constant_input(std::size_t index) const {
  return graph_.constant(node_->input(index));
}

std::shared_ptr<const Weight> Builder::weight(std::size_t index, bool transposed) {
  const auto matrix = constant_input(index);
  if (!matrix || matrix->rank() != 2 || count_of(matrix->shape) == 0) return nullptr;
  const Tensor turned = transposed ? permuted(*matrix, {1, 0}) : *matrix;
  auto& weight = weights_[{matrix->data, transposed}];
  if (!weight || weight->shape != turned.shape) weight = std::make_shared<Weight>(turned);
  return weight;
}

std::size_t Builder::number(float value) {
  program_.variables.push_back({.constant = own_copy({.data = &value})});
  return program_.variables.size() - 1;
}

std::size_t Builder::add(decltype(Step::work) work, std::vector<std::size_t> inputs) {
  const std::size_t result = program_.variables.size();
  program_.variables.emplace_back();
  program_.steps.push_back({.work = std::move(work),
                            .inputs = std::move(inputs),
                            .outputs = {result},
                            .node = label_of(*node_)});
  return result;
}

std::size_t Builder::adjust(kernels::Operation operation, std::size_t x, std::size_t parameter) {
  const std::size_t result = add(operation, {x, parameter});
  program_.steps.back().keeps_shape = true;
  return result;
}

void Builder::end() {
  std::vector<std::size_t>& results = program_.steps.back().outputs;
  results.clear();
  for (const Operand& output : node_->outputs) {
    if (output) results.push_back(*output);
  }
}

Program Builder::finish(const std::vector<std::string>& inputs,
                        const std::vector<std::string>& outputs) && {
  for (std::size_t id = 0; id < graph_.values.size(); ++id) {
    program_.variables[id].output = place_of(graph_.values[id].name, outputs);
  }
  const std::vector<bool> read = drop_idle_steps(program_);
  for (std::size_t i = 0; i < program_.steps.size(); ++i) {
    const Step& step = program_.steps[i];
    for (const std::size_t id : step.outputs) program_.variables[id].last_step = i;
    for (const std::size_t id : step.inputs) {
      program_.variables[id].last_step = i;
      program_.variables[id].feeds_elementwise |= step.is_elementwise();
    }
  }
  for (std::size_t id = 0; id < graph_.values.size(); ++id) {
    const Value& value = graph_.values[id];
    Variable& variable = program_.variables[id];
    if (value.producer || !read[id]) continue;
    if (const auto constant = graph_.constant(id)) {
      variable.constant = own_copy(*constant);
    } else if (variable.input = place_of(value.name, inputs); !variable.input) {
      throw std::logic_error("ONNX Runtime does not pass the input " + value.name);
    }
  }
  return std::move(program_);
}

}  // namespace mezzo::provider
