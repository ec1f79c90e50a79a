// LSTM, GRU and RNN. The inputs are multiplied for all steps at once, and then a scan multiplies
// the hidden state at each. The states stay in fp32.

#include <array>
#include <format>

#include "mezzo/error.h"
#include "provider/ops/integers.h"
#include "provider/ops/matmul.h"
#include "provider/ops/op.h"
#include "provider/ops/product.h"

namespace mezzo::provider {
namespace {

using Do = kernels::Operation;

enum Input : std::uint8_t { kX, kW, kR, kBias, kLengths, kHidden, kCell };

// From [directions, gates * hidden, depth] to [directions, gates, depth, hidden].
template <std::size_t kGates>
Tensor by_gate(const Tensor& weights) {
  if (weights.rank() != 3)
    throw InputError("its weights need 3 axes, but have the shape " + text_of(weights.shape));
  return transposed(unflattened(weights, 1, {kGates, weights.shape[1] / kGates}));
}

template <std::size_t kGates>
Tensor pack_gates(Planner& planner, const Attributes& /*attributes*/, const Tensor& weights) {
  return packed(planner, by_gate<kGates>(weights));
}

// One step in one direction. Gates are [gates, batch, hidden], and states [batch, hidden].
struct Cell {
  Call& call;
  Tensor inputs;  // The gates' sums so far.
  Tensor weights;
  Tensor packed;
  Tensor bias;  // Of the hidden state's product.
  Tensor hidden;
  Tensor cell;
  Tensor is_running;  // For each sequence, if they have lengths.

  [[nodiscard]] Tensor product(const Tensor& state, std::size_t first, std::size_t count) const {
    Tensor sums = matmul(call.planner, state, sliced(weights, 0, first, count),
                         sliced(packed, 0, first, count));
    return bias.buffer ? call.apply(Do::add, std::move(sums), sliced(bias, 0, first, count))
                       : std::move(sums);
  }
  [[nodiscard]] Tensor gates(const Tensor& state, std::size_t first, std::size_t count) const {
    return call.apply(Do::add, product(state, first, count), sliced(inputs, 0, first, count));
  }
  void update(const Tensor& state, Tensor next) const {
    if (is_running.buffer) next = call.apply(Do::select, is_running, std::move(next), state);
    copy(call.planner, std::move(next), state);
  }
};

// The gates are input, output, forget and cell.
void lstm_step(const Cell& cell) {
  Call& call = cell.call;
  const Tensor gates = cell.gates(cell.hidden, 0, 4);
  const Tensor opened = call.apply(Do::sigmoid, sliced(gates, 0, 0, 3));
  Tensor added = call.apply(Do::multiply, call.apply(Do::tanh, without_axis(gates, 0, 3)),
                            without_axis(opened, 0, 0));
  cell.update(cell.cell,
              call.apply(Do::add, call.apply(Do::multiply, cell.cell, without_axis(opened, 0, 2)),
                         std::move(added)));
  cell.update(cell.hidden, call.apply(Do::multiply, call.apply(Do::tanh, cell.cell),
                                      without_axis(opened, 0, 1)));
}

// The gates are update, reset and new.
void gru_step(const Cell& cell) {
  Call& call = cell.call;
  const Tensor opened = call.apply(Do::sigmoid, cell.gates(cell.hidden, 0, 2));
  const Tensor reset = without_axis(opened, 0, 1);
  call.planner.address(opened);
  Tensor sums =
      call.attributes.integer("linear_before_reset") != 0
          ? call.apply(Do::add, call.apply(Do::multiply, cell.product(cell.hidden, 2, 1), reset),
                       sliced(cell.inputs, 0, 2, 1))
          : cell.gates(call.apply(Do::multiply, cell.hidden, reset), 2, 1);
  // The product must be over before the state that it reads changes.
  const Tensor fresh = without_axis(call.apply(Do::tanh, std::move(sums)), 0);
  call.planner.address(fresh);
  Tensor kept = call.apply(Do::multiply, call.apply(Do::subtract, cell.hidden, fresh),
                           without_axis(opened, 0, 0));
  cell.update(cell.hidden, call.apply(Do::add, std::move(kept), fresh));
}

void rnn_step(const Cell& cell) {
  const Tensor next = without_axis(cell.call.apply(Do::tanh, cell.gates(cell.hidden, 0, 1)), 0);
  cell.call.planner.address(next);
  cell.update(cell.hidden, next);
}

// Ports with the batch first are seen with it second.
Tensor in_layout(const Call& call, Tensor x) {
  if (x.rank() != 3) throw InputError("it needs 3 axes, but got the shape " + text_of(x.shape));
  return call.attributes.integer("layout") != 0 ? permuted(std::move(x), {1, 0, 2}) : std::move(x);
}

Tensor first_state(Call& call, std::size_t input, const Shape& shape) {
  Tensor state = call.planner.allocate(Element::fp32, shape, row_major(3));
  copy(call.planner,
       expanded(call.has(input) ? in_layout(call, call.take(input)) : positions(0, 1), shape),
       state);
  return state;
}

// [steps, batch, 1]: whether each sequence is that long.
Tensor running_steps(Call& call, std::size_t steps, std::size_t batch) {
  const Tensor lengths =
      expanded(converted(call.planner, call.take(kLengths), Element::fp32), {batch});
  return with_axis(call.apply(Do::less, with_axis(positions(0, steps), 1), lengths), 2);
}

// A sequence with no steps ends in zeros.
void give_results(Call& call, const Tensor& y, const Tensors& states, const Tensor& running) {
  call.give(call.attributes.integer("layout") != 0 ? permuted(y, {2, 0, 1, 3}) : y);
  for (const Tensor& state : states) {
    call.give(in_layout(call, running.buffer && y.shape[0] > 0
                                  ? call.apply(Do::select, without_axis(running, 0), state, 0.0F)
                                  : state));
  }
}

template <std::size_t kGates, void (*kStep)(const Cell&)>
void recur(Call& call) {
  Planner& planner = call.planner;
  const Tensor x = retyped(planner, in_layout(call, call.take(kX)), Element::bf16);
  const auto packed_input = [&](std::size_t i) {
    return call.pack(i).buffer ? call.pack(i)
                               : pack_gates<kGates>(planner, call.attributes, call.inputs[i]);
  };
  const std::array packs = {packed_input(kW), packed_input(kR)};
  const std::array weights = {by_gate<kGates>(call.take(kW)), by_gate<kGates>(call.take(kR))};
  const std::string direction = call.attributes.text("direction");
  const Shape shape = {direction == "bidirectional" ? 2U : 1U, x.shape[1], weights[1].shape[3]};
  if (weights[1].shape != Shape{shape[0], kGates, shape[2], shape[2]} ||
      weights[0].shape[0] != shape[0] || weights[0].shape[3] != shape[2]) {
    throw InputError(
        std::format("its weights do not fit {} directions of {} units", shape[0], shape[2]));
  }
  const Tensor biases =
      call.has(kBias) ? unflattened(expanded(call.take(kBias), {shape[0], 2 * kGates * shape[2]}),
                                    1, {2, kGates, 1, shape[2]})
                      : Tensor();
  if (biases.buffer) planner.address(biases);
  const Tensor hidden = first_state(call, kHidden, shape);
  const Tensor cells = first_state(call, kCell, shape);
  const Tensor running = call.has(kLengths) ? running_steps(call, x.shape[0], shape[1]) : Tensor();
  const Tensor y = planner.allocate(call.wants(0) ? call.types[0] : Element::bf16,
                                    {x.shape[0], shape[0], shape[1], shape[2]}, {0, 2, 1, 3});
  for (std::size_t way = 0; way < shape[0]; ++way) {
    const auto own = [&](const Tensor& each) { return without_axis(each, 0, way); };
    Tensor inputs = matmul(planner, x, with_axis(own(weights[0]), 1), with_axis(own(packs[0]), 1));
    if (biases.buffer)
      inputs =
          call.apply(Do::add, std::move(inputs), with_axis(without_axis(own(biases), 0, 0), 1));
    Tensors sequences = {permuted(std::move(inputs), {1, 0, 2, 3}), without_axis(y, 1, way)};
    if (running.buffer) sequences.push_back(running);
    planner.scan(sequences, way == 1 || direction == "reverse", [&](const Tensors& now) {
      const Cell cell = {.call = call,
                         .inputs = now[0],
                         .weights = own(weights[1]),
                         .packed = own(packs[1]),
                         .bias = biases.buffer ? without_axis(own(biases), 0, 1) : Tensor(),
                         .hidden = own(hidden),
                         .cell = own(cells),
                         .is_running = running.buffer ? now[2] : Tensor()};
      kStep(cell);
      copy(planner,
           running.buffer ? call.apply(Do::select, now[2], cell.hidden, 0.0F) : cell.hidden,
           now[1]);
    });
  }
  give_results(call, y, {hidden, cells}, running);
}

bool is_plain(const Attributes& attributes, const std::string& activations) {
  const std::string given = attributes.text("activations", activations);
  return (given == activations || given == activations + " " + activations) &&
         attributes.integer("input_forget") == 0 && !attributes.values.contains("clip");
}

}  // namespace

std::span<const Op> recurrent_ops() {
  // clang-format off
  static constexpr auto kOps = std::to_array<Op>({
    {"GRU", "fwwfif-", recur<3, gru_step>, Role::multiplies, "f",
     [](const Attributes& given) { return is_plain(given, "Sigmoid Tanh"); }, pack_gates<3>},
    {"LSTM", "fwwfiff-", recur<4, lstm_step>, Role::multiplies, "f",
     [](const Attributes& given) { return is_plain(given, "Sigmoid Tanh Tanh"); }, pack_gates<4>},
    {"RNN", "fwwfif-", recur<1, rnn_step>, Role::multiplies, "f",
     [](const Attributes& given) { return is_plain(given, "Tanh"); }, pack_gates<1>},
  });
  // clang-format on
  return kOps;
}

}  // namespace mezzo::provider
