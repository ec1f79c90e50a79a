#include "provider/program/program.h"

#include <algorithm>
#include <format>
#include <utility>

#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

using kernels::Operation;

constexpr std::size_t kMostFusedSteps = 32;

// One sweep in the making.
struct Fusion {
  Source source;
  kernels::Formula formula;
  std::vector<Tensor> tensors;
  std::vector<std::pair<std::size_t, std::size_t>> results;  // Variables, and their results.

  [[nodiscard]] const std::size_t* result_of(std::size_t variable) const {
    const auto found =
        std::ranges::find(results, variable, &std::pair<std::size_t, std::size_t>::first);
    return found == results.end() ? nullptr : &found->second;
  }

  std::size_t add_plane(const Tensor& tensor) {
    tensors.push_back(tensor);
    return tensors.size();
  }
};

class Run {
 public:
  Run(const Program& program, const Host& host, const Ports& ports)
      : program_(program), host_(host), ports_(ports), tensors_(program.variables.size()) {}

  void all() {
    try {
      while (next_ < program_.steps.size()) {
        const std::size_t first = next_;
        const auto* view = std::get_if<View>(&step().work);
        view != nullptr ? take_view(*view) : take_sweep();
        free_after(first);
      }
    } catch (const InputError& error) {
      const Step& failed = program_.steps[std::min(next_, program_.steps.size() - 1)];
      throw InputError(failed.node + ": " + error.what() + "; check the shapes of the inputs");
    }
  }

 private:
  [[nodiscard]] const Step& step() const { return program_.steps[next_]; }

  const Tensor& tensor(std::size_t id) {
    const Variable& variable = program_.variables[id];
    if (variable.constant) return *variable.constant;
    if (variable.input && tensors_[id].data == nullptr) {
      tensors_[id] = ports_.input(*variable.input, variable.type);
    }
    return tensors_[id];
  }

  Inputs inputs() {
    inputs_.clear();
    for (const std::size_t id : step().inputs) inputs_.push_back(&tensor(id));
    return inputs_;
  }

  void deliver(std::size_t id) {
    const Variable& variable = program_.variables[id];
    if (!variable.output) return;
    const Tensor& from = tensors_[id];
    copy(host_, from, ports_.output(*variable.output, variable.type, from.shape),
         row_major(from.rank()));
  }

  void take_view(const View& view) {
    std::vector<Tensor> results = view(host_, inputs());
    for (std::size_t i = 0; i < results.size(); ++i) {
      tensors_[step().outputs[i]] = std::move(results[i]);
      deliver(step().outputs[i]);
    }
    ++next_;
  }

  // In the order of an input that has the whole shape, so that a layout lasts through the step.
  Source elementwise_source() {
    Source source;
    for (const Tensor* input : inputs()) source.shape = broadcast(source.shape, input->shape);
    if (step().keeps_shape && source.shape != inputs_[0]->shape) {
      throw InputError(std::format("the shape {} cannot be broadcast to {}",
                                   text_of(inputs_[1]->shape), text_of(inputs_[0]->shape)));
    }
    const auto whole =
        std::ranges::find_if(inputs_, [&](auto* input) { return input->shape == source.shape; });
    source.order = whole == inputs_.end() ? row_major(source.shape.size()) : order_of(**whole);
    return source;
  }

  bool continues(const Fusion& fusion) {
    if (next_ == program_.steps.size() || !step().is_elementwise()) return false;
    const auto is_fused = [&](std::size_t id) { return fusion.result_of(id) != nullptr; };
    const auto fits = [&](std::size_t id) {
      const Shape& shape = fusion.source.shape;
      return is_fused(id) || broadcast(shape, tensor(id).shape) == shape;
    };
    return std::ranges::any_of(step().inputs, is_fused) && std::ranges::all_of(step().inputs, fits);
  }

  // Between steps nothing is rounded, unless the graph spells out a cast.
  void append(Fusion& fusion) {
    std::array<std::size_t, 3> all = {};
    const std::span operands(all.data(), step().inputs.size());
    std::ranges::transform(step().inputs, operands.begin(), [&](std::size_t id) {
      const std::size_t* known = fusion.result_of(id);
      return known != nullptr ? *known : fusion.formula.load(fusion.add_plane(tensor(id)));
    });
    const std::size_t id = step().outputs[0];
    const Variable& variable = program_.variables[id];
    std::size_t result = operands[0];
    if (const auto* operation = std::get_if<Operation>(&step().work)) {
      result = fusion.formula.apply(*operation, operands);
    } else if (variable.type == Element::bf16 && variable.feeds_elementwise) {
      result = fusion.formula.apply(Operation::round, operands);
    }
    fusion.results.emplace_back(id, result);
    ++next_;
  }

  // Returns the outputs that could not be written in place.
  std::vector<std::size_t> add_stores(Fusion& fusion) {
    const Source& source = fusion.source;
    std::vector<std::size_t> undelivered;
    for (const auto& [id, result] : fusion.results) {
      const Variable& variable = program_.variables[id];
      if (variable.last_step < next_ && !variable.output) continue;
      if (variable.output && is_dense(dense_tensor(variable.type, source.shape, source.order),
                                      row_major(source.shape.size()))) {
        tensors_[id] = ports_.output(*variable.output, variable.type, source.shape);
      } else {
        tensors_[id] = allocate(host_, variable.type, source.shape, source.order);
        if (variable.output) undelivered.push_back(id);
      }
      fusion.formula.store(result, fusion.add_plane(tensors_[id]));
    }
    return undelivered;
  }

  void take_sweep() {
    const std::size_t first = next_;
    Fusion fusion;
    if (const auto* kernel = std::get_if<Kernel>(&step().work)) {
      fusion.source = (*kernel)(host_, inputs());
      fusion.results.emplace_back(step().outputs[0], fusion.formula.load(0));
      ++next_;
    } else {
      fusion.source = elementwise_source();
      append(fusion);
    }
    while (next_ - first < kMostFusedSteps && continues(fusion)) append(fusion);
    const std::vector<std::size_t> undelivered = add_stores(fusion);
    fusion.formula.finish();
    sweep(host_, fusion.source, fusion.formula, fusion.tensors);
    for (const std::size_t id : undelivered) deliver(id);
  }

  void free_after(std::size_t first) {
    for (const Step& done : std::span(program_.steps).subspan(first, next_ - first)) {
      for (const auto* ids : {&done.inputs, &done.outputs}) {
        for (const std::size_t id : *ids) {
          if (program_.variables[id].last_step < next_) tensors_[id].owner.reset();
        }
      }
    }
  }

  const Program& program_;
  const Host& host_;
  const Ports& ports_;
  std::vector<Tensor> tensors_;
  std::vector<const Tensor*> inputs_;
  std::size_t next_ = 0;
};

}  // namespace

void run(const Program& program, const Host& host, const Ports& ports) {
  Run(program, host, ports).all();
}

}  // namespace mezzo::provider
