#pragma once

// One direction of one layer of an LSTM or a GRU, as PyTorch defines them.
//
// Note [What a recurrence saves]
// Backward needs every step's gates and state. A sweep keeps just the four sums that enter a
// cell's activations, in fp16 whatever the data's type: the activations are flat long before its
// range ends, and only a sum below 6e-5 loses digits. The rest follows from those without a matrix
// product.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/gemm.h"

namespace mezzo::kernels {

enum class Cell : std::uint8_t { lstm, gru };

inline constexpr std::size_t kSavedSums = 4;

constexpr std::size_t count_gates(Cell cell) { return cell == Cell::lstm ? 4 : 3; }

// Whether states and gates may be rounded to multiply with bf16 instructions. A GRU's would then
// leave its gradients more than one rounding from fp32's.
constexpr bool rounds_operands(Cell cell, Dtype weights) {
  return cell == Cell::lstm && weights == Dtype::bf16;
}

// Sequences lie step after step, the longest first within each. All arrays are dense rows of fp32,
// one for each step of each sequence unless they say otherwise.
struct Sweep {
  Cell cell = Cell::lstm;
  std::span<const std::int64_t> batch_sizes;  // How many sequences each step has.
  bool reverse = false;
  std::size_t width = 0;
  Matrices weight;  // The recurrent one, gates * width by width.
  Matrices bias;    // One row; may have no data.
};

// One row for each sequence. A sweep starts from it and leaves its end in it.
struct State {
  float* hidden;
  float* cell;  // Only for an LSTM.
};

// `inputs` are the layer's inputs times its input weight, plus that bias. `saved` may be null.
void sweep_forward(const Sweep& sweep, const float* inputs, State state, float* outputs,
                   std::uint16_t* saved, const Threads& threads);

// Finds the outputs again, and the state before each step.
void replay(const Sweep& sweep, const std::uint16_t* saved, State state, float* outputs,
            State before, const Threads& threads);

// The gradients of the two products that enter the gates. For an LSTM they may be one array.
struct GateGradients {
  float* input;
  float* recurrent;
};

// `slopes` starts as the gradient of the last state, and ends as that of the first.
void sweep_backward(const Sweep& sweep, const std::uint16_t* saved, State before,
                    const float* output_gradients, State slopes, GateGradients results,
                    const Threads& threads);

}  // namespace mezzo::kernels
