#include "kernels/nn/recurrence.h"

#include <algorithm>
#include <array>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/recurrence.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// For an LSTM: input, forget, candidate and output. For a GRU: reset, update, and the input's and
// the state's parts of the candidate.
using Sums = std::array<Floats, kSavedSums>;

HWY_INLINE Sums load_sums(const std::uint16_t* saved, size_t width, auto at) {
  Sums sums;
  for (size_t i = 0; i < kSavedSums; ++i) sums[i] = Fp16::load(saved + (i * width), at);
  return sums;
}

HWY_INLINE void save_sum(Floats sum, std::uint16_t* saved, auto at) {
  const Floats largest = splat(65504);
  Fp16::store(hn::IfThenElse(hn::Gt(hn::Abs(sum), largest), hn::CopySign(largest, sum), sum), saved,
              at);
}

HWY_INLINE Floats sigmoid_slope(Floats value) { return hn::NegMulAdd(value, value, value); }
HWY_INLINE Floats tanh_slope(Floats value) { return hn::NegMulAdd(value, value, splat(1)); }

struct Lstm {
  HWY_INLINE Lstm(const Sums& sums, Floats cell_before)
      : input(sigmoid(sums[0])),
        forget(sigmoid(sums[1])),
        candidate(tanh(sums[2])),
        output(sigmoid(sums[3])),
        cell(hn::MulAdd(forget, cell_before, hn::Mul(input, candidate))),
        squashed(tanh(cell)) {}

  Floats input, forget, candidate, output, cell, squashed;
};

struct Gru {
  HWY_INLINE explicit Gru(const Sums& sums)
      : reset(sigmoid(sums[0])),
        update(sigmoid(sums[1])),
        candidate(tanh(hn::MulAdd(reset, sums[3], sums[2]))) {}

  Floats reset, update, candidate;
};

HWY_INLINE void advance(Cell cell, const Sums& sums, const State state, auto at) {
  if (cell == Cell::lstm) {
    const Lstm step(sums, Fp32::load(state.cell, at));
    Fp32::store(step.cell, state.cell, at);
    Fp32::store(hn::Mul(step.output, step.squashed), state.hidden, at);
  } else {
    const Gru step(sums);
    const Floats gap = hn::Sub(Fp32::load(state.hidden, at), step.candidate);
    Fp32::store(hn::MulAdd(step.update, gap, step.candidate), state.hidden, at);
  }
}

// Each of these is one step of one sequence.

void run_cell(Cell cell, size_t width, const float* input, const float* recurrent,
              const State state, std::uint16_t* saved) {
  for_each_vector(0, width, [&](auto at) HWY_ATTR {
    const auto gate = [&](const float* gates, size_t i)
                          HWY_ATTR { return Fp32::load(gates + (i * width), at); };
    const auto both = [&](size_t i)
                          HWY_ATTR { return hn::Add(gate(input, i), gate(recurrent, i)); };
    const Sums sums = cell == Cell::lstm
                          ? Sums{both(0), both(1), both(2), both(3)}
                          : Sums{both(0), both(1), gate(input, 2), gate(recurrent, 2)};
    advance(cell, sums, state, at);
    if (saved == nullptr) return;
    for (size_t i = 0; i < kSavedSums; ++i) save_sum(sums[i], saved + (i * width), at);
  });
}

void replay_cell(Cell cell, size_t width, const std::uint16_t* saved, const State state) {
  for_each_vector(0, width,
                  [&](auto at) HWY_ATTR { advance(cell, load_sums(saved, width, at), state, at); });
}

// Both leave in `slopes` all of the earlier state's gradient but the recurrent product's part.

void differentiate_lstm(size_t width, const std::uint16_t* saved, const State before,
                        const State slopes, const GateGradients results) {
  for_each_vector(0, width, [&](auto at) HWY_ATTR {
    const Floats cell_before = Fp32::load(before.cell, at);
    const Lstm step(load_sums(saved, width, at), cell_before);
    const Floats hidden = Fp32::load(slopes.hidden, at);
    const Floats cell = hn::MulAdd(hn::Mul(hidden, step.output), tanh_slope(step.squashed),
                                   Fp32::load(slopes.cell, at));
    const Sums gates = {hn::Mul(hn::Mul(cell, step.candidate), sigmoid_slope(step.input)),
                        hn::Mul(hn::Mul(cell, cell_before), sigmoid_slope(step.forget)),
                        hn::Mul(hn::Mul(cell, step.input), tanh_slope(step.candidate)),
                        hn::Mul(hn::Mul(hidden, step.squashed), sigmoid_slope(step.output))};
    for (size_t i = 0; i < gates.size(); ++i) {
      Fp32::store(gates[i], results.input + (i * width), at);
      Fp32::store(gates[i], results.recurrent + (i * width), at);
    }
    Fp32::store(hn::Mul(cell, step.forget), slopes.cell, at);
    Fp32::store(hn::Zero(kF32), slopes.hidden, at);
  });
}

void differentiate_gru(size_t width, const std::uint16_t* saved, const State before,
                       const State slopes, const GateGradients results) {
  for_each_vector(0, width, [&](auto at) HWY_ATTR {
    const Sums sums = load_sums(saved, width, at);
    const Gru step(sums);
    const Floats hidden = Fp32::load(slopes.hidden, at);
    const Floats candidate =
        hn::Mul(hn::NegMulAdd(hidden, step.update, hidden), tanh_slope(step.candidate));
    const Floats gap = hn::Sub(Fp32::load(before.hidden, at), step.candidate);
    const std::array gates = {hn::Mul(hn::Mul(candidate, sums[3]), sigmoid_slope(step.reset)),
                              hn::Mul(hn::Mul(hidden, gap), sigmoid_slope(step.update))};
    for (size_t i = 0; i < gates.size(); ++i) {
      Fp32::store(gates[i], results.input + (i * width), at);
      Fp32::store(gates[i], results.recurrent + (i * width), at);
    }
    Fp32::store(candidate, results.input + (2 * width), at);
    Fp32::store(hn::Mul(candidate, step.reset), results.recurrent + (2 * width), at);
    Fp32::store(hn::Mul(hidden, step.update), slopes.hidden, at);
  });
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {
namespace {

HWY_EXPORT(run_cell);
HWY_EXPORT(replay_cell);
HWY_EXPORT(differentiate_lstm);
HWY_EXPORT(differentiate_gru);

// A cell costs about as much as this many elements of a plain pass over memory.
constexpr size_t kCellCost = 8;

struct Step {
  size_t first_row;
  size_t rows;
};

// In the order of the sweep.
std::vector<Step> steps_of(const Sweep& sweep) {
  std::vector<Step> steps;
  size_t row = 0;
  for (const std::int64_t size : sweep.batch_sizes) {
    row += steps.emplace_back(row, static_cast<size_t>(size)).rows;
  }
  if (sweep.reverse) std::ranges::reverse(steps);
  return steps;
}

State row_of(const Sweep& sweep, const State state, size_t row) {
  return {.hidden = state.hidden + (row * sweep.width),
          .cell = sweep.cell == Cell::lstm ? state.cell + (row * sweep.width) : nullptr};
}

}  // namespace

void sweep_forward(const Sweep& sweep, const float* inputs, State state, float* outputs,
                   std::uint16_t* saved, const Threads& threads) {
  const size_t width = sweep.width;
  const size_t gates = count_gates(sweep.cell) * width;
  Scratch scratch;
  Scratch packed;
  Gemm product = {.columns = gates,
                  .depth = width,
                  .left = dense_matrix(state.hidden, width),
                  .right = sweep.weight.transposed(),
                  .addend = sweep.bias,
                  .rounds = rounds_operands(sweep.cell, sweep.weight.dtype)};
  product.packed_right = packed_for_reuse(product, packed, threads);
  for (const Step step : steps_of(sweep)) {
    float* recurrent = scratch.floats(step.rows * gates);
    product.rows = step.rows;
    product.result = {.data = recurrent};
    multiply(product, threads);
    for_each_row(threads, step.rows, kCellCost * width, [&](size_t i) {
      const size_t row = step.first_row + i;
      const State own = row_of(sweep, state, i);
      HWY_DYNAMIC_DISPATCH(run_cell)(sweep.cell, width, inputs + (row * gates),
                                     recurrent + (i * gates), own,
                                     saved == nullptr ? saved : saved + (row * kSavedSums * width));
      std::copy_n(own.hidden, width, outputs + (row * width));
    });
  }
}

void replay(const Sweep& sweep, const std::uint16_t* saved, State state, float* outputs,
            State before, const Threads& threads) {
  const size_t width = sweep.width;
  const std::vector<Step> steps = steps_of(sweep);
  const auto sequences = static_cast<size_t>(sweep.batch_sizes.front());
  for_each_row(threads, sequences, kCellCost * width * steps.size(), [&](size_t i) {
    const State own = row_of(sweep, state, i);
    for (const Step step : steps) {
      if (i >= step.rows) continue;
      const size_t row = step.first_row + i;
      const State earlier = row_of(sweep, before, row);
      std::copy_n(own.hidden, width, earlier.hidden);
      if (sweep.cell == Cell::lstm) std::copy_n(own.cell, width, earlier.cell);
      HWY_DYNAMIC_DISPATCH(replay_cell)(sweep.cell, width, saved + (row * kSavedSums * width), own);
      std::copy_n(own.hidden, width, outputs + (row * width));
    }
  });
}

void sweep_backward(const Sweep& sweep, const std::uint16_t* saved, State before,
                    const float* output_gradients, State slopes, GateGradients results,
                    const Threads& threads) {
  const size_t width = sweep.width;
  const size_t gates = count_gates(sweep.cell) * width;
  const auto differentiate = sweep.cell == Cell::lstm ? HWY_DYNAMIC_POINTER(differentiate_lstm)
                                                      : HWY_DYNAMIC_POINTER(differentiate_gru);
  std::vector<Step> steps = steps_of(sweep);
  std::ranges::reverse(steps);
  Scratch packed;
  Gemm product = {.columns = width,
                  .depth = gates,
                  .right = sweep.weight,
                  .addend = dense_matrix(slopes.hidden, width),
                  .result = {.data = slopes.hidden},
                  .rounds = rounds_operands(sweep.cell, sweep.weight.dtype)};
  product.packed_right = packed_for_reuse(product, packed, threads);
  for (const Step step : steps) {
    for_each_row(threads, step.rows, kCellCost * width, [&](size_t i) {
      const size_t row = step.first_row + i;
      const State own = row_of(sweep, slopes, i);
      for (size_t j = 0; j < width; ++j) own.hidden[j] += output_gradients[(row * width) + j];
      differentiate(
          width, saved + (row * kSavedSums * width), row_of(sweep, before, row), own,
          {.input = results.input + (row * gates), .recurrent = results.recurrent + (row * gates)});
    });
    product.rows = step.rows;
    product.left = dense_matrix(results.recurrent + (step.first_row * gates), gates);
    multiply(product, threads);
  }
}

}  // namespace mezzo::kernels
#endif
