#include <algorithm>
#include <cstring>
#include <ranges>
#include <unordered_map>

#include "mezzo/error.h"
#include "provider/program/sizes.h"

namespace mezzo::provider {
namespace {

// The runtime may free its constants once the region is compiled.
void keep(Buffer& buffer) {
  if (std::exchange(buffer.is_constant, true) || buffer.owner || buffer.data == buffer.few.data())
    return;
  buffer.owner = allocate_bytes(buffer.size);
  buffer.data = static_cast<std::byte*>(std::memcpy(buffer.owner.get(), buffer.data, buffer.size));
}

class Translator {
 public:
  Translator(const Graph& region, PackedWeights& weights) : region_(region), weights_(weights) {
    planner_.at_once = true;
    for (std::size_t id = 0; id < region.values.size(); ++id)
      constants_.push_back(region.constant(id).value_or(Tensor()));
    program_.variables.resize(constants_.size());
  }

  void add(const Node& node) {
    const Signature signature = region_.signature_of(node);
    Step step = {.op = find_op(signature),
                 .inputs = {node.inputs.begin(), node.inputs.end()},
                 .outputs = {node.outputs.begin(), node.outputs.end()},
                 .attributes = node.attributes,
                 .label = label_of(node)};
    if (step.op == nullptr) throw std::logic_error("mezzo's provider was given " + step.label);
    step.at_once = is_of_integers(*step.op, signature);
    for (const Operand& output : node.outputs) step.types.push_back(region_.type_of(output));
    const auto is_constant = [&](const Operand& input) { return !input || constant(input).buffer; };
    if (std::ranges::all_of(node.inputs, is_constant) && fold(step)) return;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (step.op->input(i) == 'w' && constant(node.inputs[i]).buffer) pack(step, i);
    }
    size_lists_.simplify(step);
    program_.steps.push_back(std::move(step));
  }

  Program finish(const std::vector<std::string>& inputs,
                 const std::vector<std::string>& outputs) && {
    std::unordered_map<std::string_view, std::size_t> ids;
    for (std::size_t id = 0; id < region_.values.size(); ++id) ids[region_.values[id].name] = id;
    for (const std::string& name : inputs) {
      const auto found = ids.find(name);
      const bool is_used = found != ids.end() && !constant(found->second).buffer;
      const Operand id = is_used ? Operand(found->second) : std::nullopt;
      program_.inputs.emplace_back(id, region_.type_of(id));
    }
    std::vector<bool> is_read(program_.variables.size());
    for (const std::string& name : outputs) {
      program_.variables[ids.at(name)].output = program_.outputs++;
      is_read[ids.at(name)] = true;
    }
    drop_idle_steps();
    trace_reads(is_read);
    for (std::size_t id = 0; id < is_read.size(); ++id) {
      Tensor& tensor = constants_[id];
      if (!tensor.buffer) continue;
      is_read[id] ? keep(*tensor.buffer) : tensor.buffer.reset();
      program_.variables[id].constant = std::make_shared<Tensor>(tensor);
    }
    give_homes();
    return std::move(program_);
  }

 private:
  [[nodiscard]] Tensor constant(Operand id) const { return id ? constants_[*id] : Tensor(); }

  // An error waits for a run, since the node may lie in a branch that none takes.
  bool fold(const Step& step) {
    Call call = call_of(planner_, step);
    for (const Operand& input : step.inputs) call.inputs.push_back(constant(input));
    try {
      plan_step(step, call);
    } catch (const InputError&) {
      return false;
    }
    for (std::size_t i = 0; i < step.outputs.size(); ++i) {
      if (const Operand id = step.outputs[i]) constants_[*id] = call.outputs[i];
    }
    return true;
  }

  void pack(Step& step, std::size_t index) {
    const std::size_t id = step.inputs[index].value_or(0);
    Tensor& weight = weights_.by_use[{region_.values[id].name, step.op, step.attributes.values}];
    try {
      planner_.weights = &weights_.memory;
      if (!weight.buffer) weight = step.op->pack(planner_, step.attributes, constant(id));
      planner_.weights = nullptr;
    } catch (const InputError& error) {
      throw InputError(step.label + ": " + error.what());
    }
    keep(*weight.buffer);
    step.packs.resize(index + 1);
    step.packs[index] = weight;
  }

  void drop_idle_steps() {
    std::vector<bool> is_used(constants_.size());
    const auto is_idle = [&](const Step& step) {
      return std::ranges::none_of(step.outputs, [&](Operand id) {
        return id && (is_used[*id] || program_.variables[*id].output);
      });
    };
    for (const Step& step : program_.steps | std::views::reverse) {
      if (is_idle(step)) continue;
      for (const Operand& id : step.inputs) {
        if (id) is_used[*id] = true;
      }
    }
    std::erase_if(program_.steps, is_idle);
  }

  // Backward, a variable needs its home from the last step that looks at it to the one that writes
  // it.
  void give_homes() {
    std::vector<bool> has_home(constants_.size());
    std::vector<std::uint32_t> vacant;
    const auto house = [&](Operand id) {
      if (!id || has_home[*id] || program_.variables[*id].constant) return;
      if (vacant.empty()) vacant.push_back(program_.homes++);
      has_home[*id] = true;
      program_.variables[*id].home = vacant.back();
      vacant.pop_back();
    };
    for (const Step& step : program_.steps | std::views::reverse) {
      std::ranges::for_each(step.outputs, house);
      std::ranges::for_each(step.inputs, house);
      for (const Operand& id : step.outputs) {
        if (id) vacant.push_back(program_.variables[*id].home);
      }
    }
    for (const auto& [id, type] : program_.inputs) house(id);
  }

  // Finds each variable's last step, and the steps whose numbers planning needs.
  void trace_reads(std::vector<bool>& is_read) {
    std::vector<bool> is_needed(is_read.size());
    for (std::size_t number = program_.steps.size(); number-- > 0;) {
      Step& step = program_.steps[number];
      const auto touch = [&](std::size_t id) {
        program_.variables[id].last_step =
            std::max<std::size_t>(program_.variables[id].last_step, number);
      };
      for (const Operand& output : step.outputs) {
        if (output) touch(*output), step.at_once = step.at_once || is_needed[*output];
      }
      for (std::size_t i = 0; i < step.inputs.size(); ++i) {
        const Operand id = step.inputs[i];
        if (!id || step.op->input(i) == '*' || (i < step.packs.size() && step.packs[i].buffer))
          continue;
        touch(*id);
        is_read[*id] = true;
        if (step.at_once || step.op->input(i) == 'k') is_needed[*id] = true;
      }
    }
  }

  const Graph& region_;
  PackedWeights& weights_;
  Program program_;
  std::vector<Tensor> constants_;  // By variable. Any other has no buffer.
  SizeLists size_lists_ = SizeLists(constants_);
  Plan unused_;
  Planner planner_ = Planner(unused_);
};

}  // namespace

Program translate(const Graph& region, const std::vector<std::string>& inputs,
                  const std::vector<std::string>& outputs, PackedWeights& weights) {
  Translator translator(region, weights);
  for (const Node& node : region.nodes) translator.add(node);
  return std::move(translator).finish(inputs, outputs);
}

}  // namespace mezzo::provider
