// lstm and gru on mezzo's kernels. States, and what passes between layers, stay in fp32. See
// Note [What a recurrence saves].

#include "kernels/nn/recurrence.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/record_function.h>

#include "torch/fused/fused.h"
#include "torch/routes/native.h"
#include "torch/routes/product.h"
#include "torch/routes/recomputation.h"
#include "torch/routes/widening.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// States and gates are in fp32, and are rounded for a product only where that makes it faster.
at::Tensor operand_for(kernels::Cell cell, const at::Tensor& weight, const at::Tensor& operand) {
  const at::ScalarType type = weight.scalar_type();
  return !widens(type) && kernels::rounds_operands(cell, dtype_of(weight)) ? operand.to(type)
                                                                           : operand;
}

// What a call asks for, and where each tensor lies among its inputs: the data, the batch sizes if
// it is packed, the states, and then the weights of each sweep.
struct Network {
  kernels::Cell cell;
  bool packed;
  bool has_biases;
  bool batch_first;
  int64_t layers;
  int64_t directions;
  double dropout;
  std::vector<int64_t> batch_sizes;

  [[nodiscard]] size_t first_state() const { return packed ? 2 : 1; }
  [[nodiscard]] size_t states() const { return cell == kernels::Cell::lstm ? 2 : 1; }
  [[nodiscard]] int64_t sweeps() const { return layers * directions; }
  // The input weight, then the recurrent one, then their biases.
  [[nodiscard]] size_t first_weight(int64_t sweep) const {
    return first_state() + states() + (static_cast<size_t>(sweep) * (has_biases ? 4 : 2));
  }

  // A sequence as one row for each step of each sample, and back.
  [[nodiscard]] at::Tensor to_rows(const at::Tensor& sequence) const {
    return (batch_first ? sequence.transpose(0, 1) : sequence).flatten(0, -2);
  }
  [[nodiscard]] at::Tensor from_rows(const at::Tensor& rows, at::ScalarType type) const {
    if (packed) return rows.to(type);
    const at::Tensor sequence = rows.view({std::ssize(batch_sizes), batch_sizes[0], -1});
    return (batch_first ? sequence.transpose(0, 1) : sequence).to(type);
  }
};

float* floats(const at::Tensor& tensor) { return tensor.mutable_data_ptr<float>(); }

at::Tensor fp32_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::kFloat).copy_(tensor);
}

// Dense fp32 copies of the first states, which the sweeps turn into the last.
variable_list copy_states(const Network& net, const variable_list& inputs) {
  variable_list states;
  for (size_t i = 0; i < net.states(); ++i)
    states.push_back(fp32_copy(inputs[net.first_state() + i]));
  return states;
}

// One of each of `states`, which hold one for each sweep.
kernels::State state_at(const variable_list& states, int64_t sweep) {
  const auto part = [&](const at::Tensor& all) { return floats(all) + (sweep * all.stride(0)); };
  return {.hidden = part(states[0]), .cell = states.size() > 1 ? part(states[1]) : nullptr};
}

kernels::Sweep sweep_of(const Network& net, const variable_list& inputs, int64_t sweep) {
  const size_t first = net.first_weight(sweep);
  return {.cell = net.cell,
          .batch_sizes = net.batch_sizes,
          .reverse = sweep % net.directions == 1,
          .width = static_cast<size_t>(inputs[first + 1].size(1)),
          .weight = matrices_of(inputs[first + 1]),
          .bias = net.has_biases ? matrices_of(inputs[first + 3].expand({2, -1}))
                                 : kernels::Matrices{}};
}

at::Tensor side_by_side(const variable_list& directions) {
  return directions.size() == 1 ? directions[0] : at::cat(directions, 1);
}

at::Tensor masked(const Network& net, const at::Tensor& rows, const at::Tensor& kept) {
  return rows.mul(kept).div_(1 - net.dropout);
}

// What backward needs beside the inputs.
struct SavedState {
  variable_list sums;   // For each sweep.
  variable_list masks;  // For each layer but the last, if there is dropout.
};

variable_list run_layers(const Network& net, const variable_list& inputs, SavedState* saved_state) {
  RECORD_FUNCTION("mezzo::rnn", {});
  const variable_list states = copy_states(net, inputs);
  const int64_t width = states[0].size(2);
  at::Tensor rows = net.to_rows(inputs[0]);
  for (int64_t layer = 0; layer < net.layers; ++layer) {
    variable_list outputs;
    for (int64_t s = layer * net.directions; s < (layer + 1) * net.directions; ++s) {
      const size_t first = net.first_weight(s);
      const at::Tensor gates = widened_product(
          operand_for(net.cell, inputs[first], rows), inputs[first].mT(), at::kFloat, 1,
          net.has_biases ? std::optional(inputs[first + 2]) : std::nullopt);
      outputs.push_back(at::empty({rows.size(0), width}, at::kFloat));
      void* sums = nullptr;
      if (saved_state != nullptr) {
        saved_state->sums.push_back(
            at::empty({rows.size(0), kernels::kSavedSums, width}, at::kHalf));
        sums = saved_state->sums.back().mutable_data_ptr();
      }
      kernels::sweep_forward(sweep_of(net, inputs, s), floats(gates), state_at(states, s),
                             floats(outputs.back()), static_cast<std::uint16_t*>(sums),
                             torch_threads());
    }
    rows = side_by_side(outputs);
    if (net.dropout == 0 || layer + 1 == net.layers) continue;
    // PyTorch's own draw, which backward by formula repeats.
    const at::Tensor kept = at::empty_like(rows).bernoulli_(1 - net.dropout).to(at::kBool);
    rows = masked(net, rows, kept);
    if (saved_state != nullptr) saved_state->masks.push_back(kept);
  }
  variable_list results = {net.from_rows(rows, inputs[0].scalar_type())};
  for (const at::Tensor& state : states) results.push_back(state.to(inputs[0].scalar_type()));
  return results;
}

class Backward {
 public:
  Backward(AutogradContext* context, const Network& net, const variable_list& inputs,
           const SavedState& saved_state)
      : context_(context),
        net_(&net),
        inputs_(&inputs),
        saved_state_(&saved_state),
        results_(inputs.size()) {}

  variable_list run(const variable_list& gradients) {
    RECORD_FUNCTION("mezzo::rnn_backward", {});
    const Network& net = *net_;
    replay();
    for (size_t i = 0; i < net.states(); ++i) slopes_.push_back(fp32_copy(gradients[i + 1]));
    at::Tensor above = widen(net.to_rows(gradients[0]));
    for (int64_t layer = net.layers - 1; layer >= 0; --layer) {
      at::Tensor below;
      const variable_list parts = above.chunk(net.directions, 1);
      for (int64_t d = 0; d < net.directions; ++d) {
        differentiate_sweep((layer * net.directions) + d, parts[d].contiguous(), below);
      }
      above =
          layer > 0 && net.dropout > 0 ? masked(net, below, saved_state_->masks[layer - 1]) : below;
    }
    if (above.defined()) results_[0] = net.from_rows(above, (*inputs_)[0].scalar_type());
    for (size_t i = 0; i < net.states(); ++i) {
      if (context_->needs_input_grad(net.first_state() + i)) {
        results_[net.first_state() + i] = slopes_[i];
      }
    }
    return results_;
  }

 private:
  [[nodiscard]] const std::uint16_t* sums(int64_t sweep) const {
    return static_cast<const std::uint16_t*>(saved_state_->sums[sweep].const_data_ptr());
  }

  void replay() {
    const Network& net = *net_;
    const variable_list states = copy_states(net, *inputs_);
    layer_inputs_ = {net.to_rows((*inputs_)[0])};
    const int64_t rows = layer_inputs_[0].size(0);
    for (const at::Tensor& state : states) {
      before_.push_back(at::empty({net.sweeps(), rows, state.size(2)}, at::kFloat));
    }
    for (int64_t layer = 0; layer < net.layers; ++layer) {
      variable_list outputs;
      for (int64_t s = layer * net.directions; s < (layer + 1) * net.directions; ++s) {
        outputs.push_back(at::empty({rows, states[0].size(2)}, at::kFloat));
        kernels::replay(sweep_of(net, *inputs_, s), sums(s), state_at(states, s),
                        floats(outputs.back()), state_at(before_, s), torch_threads());
      }
      if (layer + 1 == net.layers) break;
      const at::Tensor next = side_by_side(outputs);
      layer_inputs_.push_back(net.dropout > 0 ? masked(net, next, saved_state_->masks[layer])
                                              : next);
    }
  }

  // Adds the gradient of the layer's input to `below`.
  void differentiate_sweep(int64_t sweep, const at::Tensor& gradient, at::Tensor& below) {
    const Network& net = *net_;
    const size_t first = net.first_weight(sweep);
    const at::Tensor& weight = (*inputs_)[first];
    const at::Tensor input_gates = at::empty({gradient.size(0), weight.size(0)}, at::kFloat);
    const at::Tensor recurrent_gates =
        net.cell == kernels::Cell::lstm ? input_gates : at::empty_like(input_gates);
    kernels::sweep_backward(sweep_of(net, *inputs_, sweep), sums(sweep), state_at(before_, sweep),
                            floats(gradient), state_at(slopes_, sweep),
                            {.input = floats(input_gates), .recurrent = floats(recurrent_gates)},
                            torch_threads());
    const auto differentiate_product = [&](size_t index, const at::Tensor& gates,
                                           const at::Tensor& factor) {
      if (context_->needs_input_grad(index)) {
        results_[index] =
            widened_product(operand_for(net.cell, weight, gates).mT(),
                            operand_for(net.cell, weight, factor), weight.scalar_type());
      }
      if (net.has_biases && context_->needs_input_grad(index + 2)) {
        results_[index + 2] = gates.sum(0);
      }
    };
    differentiate_product(first, input_gates, layer_inputs_[sweep / net.directions]);
    differentiate_product(first + 1, recurrent_gates, before_[0][sweep]);
    if (sweep < net.directions && !context_->needs_input_grad(0)) return;
    below = widened_product(operand_for(net.cell, weight, input_gates), weight, at::kFloat, 1,
                            below.defined() ? std::optional(below) : std::nullopt);
  }

  AutogradContext* context_;
  const Network* net_;
  const variable_list* inputs_;
  const SavedState* saved_state_;
  variable_list layer_inputs_;
  variable_list before_;  // The states before each step of each sweep.
  variable_list slopes_;  // The gradients of the states.
  variable_list results_;
};

struct Recurrence : Function<Recurrence> {
  struct Notes {
    Network net;
    SavedCall saved_call;
  };

  static variable_list forward(AutogradContext* context, at::TensorList inputs, const Network* net,
                               const Call* call) {
    save_notes(context, Notes{.net = *net, .saved_call = SavedCall(*call)});
    variable_list saved = inputs.vec();
    SavedState saved_state;
    variable_list results = run_layers(*net, saved, &saved_state);
    saved.insert(saved.end(), saved_state.sums.begin(), saved_state.sums.end());
    saved.insert(saved.end(), saved_state.masks.begin(), saved_state.masks.end());
    save_typed(context, saved);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NoAutocast no_autocast;
    auto& [net, saved_call] = saved_notes<Notes>(context);
    variable_list saved = saved_typed(context);
    const auto sums = saved.begin() + static_cast<std::ptrdiff_t>(net.first_weight(net.sweeps()));
    const variable_list inputs(saved.begin(), sums);
    SavedState saved_state = {.sums = {sums, sums + net.sweeps()},
                              .masks = {sums + net.sweeps(), saved.end()}};
    for (at::Tensor& tensor : saved_state.sums) tensor = tensor.contiguous();
    variable_list results = needs_formula(gradients)
                                ? differentiate(saved_call.again(), context, inputs, gradients)
                                : Backward(context, net, inputs, saved_state).run(gradients);
    results.resize(inputs.size() + 2);
    return results;
  }
};

// (input, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first) or
// (data, batch_sizes, states, weights, has_biases, layers, dropout, train, bidirectional)
std::optional<Network> network_of(const Call& call) {
  const bool packed = call.op().schema().overload_name() == "data";
  const std::span<c10::IValue> a = call.arguments().subspan(packed ? 4 : 3);
  Network net = {
      .cell = call.facts().name == "aten::lstm" ? kernels::Cell::lstm : kernels::Cell::gru,
      .packed = packed,
      .has_biases = a[0].toBool(),
      .batch_first = !packed && a[5].toBool(),
      .layers = a[1].toInt(),
      .directions = a[4].toBool() ? 2 : 1,
      .dropout = a[3].toBool() ? a[2].toDouble() : 0};
  const at::Tensor& data = call.arguments()[0].toTensor();
  if (data.dim() != (packed ? 2 : 3) || data.numel() == 0 || net.layers < 1 || net.dropout < 0 ||
      net.dropout >= 1) {
    return std::nullopt;
  }
  if (!packed) {
    net.batch_sizes.assign(data.size(net.batch_first ? 1 : 0), data.size(net.batch_first ? 0 : 1));
    return net;
  }
  const at::Tensor sizes = call.arguments()[1].toTensor().contiguous();
  if (sizes.scalar_type() != at::kLong || sizes.dim() != 1) return std::nullopt;
  const std::span steps(sizes.const_data_ptr<int64_t>(), static_cast<size_t>(sizes.numel()));
  net.batch_sizes.assign(steps.begin(), steps.end());
  const bool valid = c10::sum_integers(net.batch_sizes) == data.size(0) && steps.back() > 0 &&
                     std::ranges::is_sorted(steps, std::greater());
  return valid ? std::optional(net) : std::nullopt;
}

// An LSTM with projections has other weights.
bool has_ordinary_shapes(const Network& net, const variable_list& inputs) {
  if (inputs.size() != net.first_weight(net.sweeps()) || inputs[net.first_state()].numel() == 0) {
    return false;
  }
  const int64_t width = inputs[net.first_state()].size(-1);
  const int64_t gates = static_cast<int64_t>(kernels::count_gates(net.cell)) * width;
  const auto is = [&](size_t i, at::IntArrayRef shape) {
    return inputs[i].sizes() == shape && inputs[i].scalar_type() == inputs[0].scalar_type();
  };
  bool fits = true;
  for (size_t i = 0; i < net.states(); ++i) {
    fits &= is(net.first_state() + i, {net.sweeps(), net.batch_sizes[0], width});
  }
  for (int64_t s = 0; s < net.sweeps(); ++s) {
    const size_t first = net.first_weight(s);
    fits &= is(first, {gates, s < net.directions ? inputs[0].size(-1) : net.directions * width}) &&
            is(first + 1, {gates, width}) &&
            (!net.has_biases || (is(first + 2, {gates}) && is(first + 3, {gates})));
  }
  return fits;
}

}  // namespace

bool fuse_recurrence(Call& call) {
  const at::ScalarType type = call.arguments()[0].toTensor().scalar_type();
  if (!is_16_bit(type) || recurs_natively(call) || !fits_kernels(call)) return false;
  const std::optional<Network> net = network_of(call);
  if (!net || !has_ordinary_shapes(*net, tensors_of(call))) return false;
  const variable_list inputs = tensors_of(call);
  finish_with(call, [&](auto /*arguments*/) {
    return std::ranges::any_of(inputs, records_gradient)
               ? Recurrence::apply(at::TensorList(inputs), &*net, &call)
               : run_layers(*net, inputs, nullptr);
  });
  return true;
}

}  // namespace mezzo
