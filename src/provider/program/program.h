#pragma once

// One region of a graph, as a list of steps. Nothing in it depends on shapes, so one program serves
// any shapes from any number of threads.

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "provider/program/sweep.h"

namespace mezzo::provider {

using Inputs = std::span<const Tensor* const>;

// Both throw InputError for shapes that do not fit.
using View = std::function<std::vector<Tensor>(const Host&, Inputs)>;
using Kernel = std::function<Source(const Host&, Inputs)>;

// An elementwise step that only changes the type.
struct Conversion {};

struct Step {
  std::variant<kernels::Operation, Conversion, View, Kernel> work;
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> outputs;
  std::string node;          // For messages.
  bool keeps_shape = false;  // Of its first input, to which the second is broadcast.

  [[nodiscard]] bool is_elementwise() const {
    return !std::holds_alternative<View>(work) && !std::holds_alternative<Kernel>(work);
  }
};

struct Variable {
  Element type = Element::fp32;
  std::optional<Tensor> constant;
  std::optional<std::size_t> input;  // Its place among the region's.
  std::optional<std::size_t> output;
  std::size_t last_step = 0;  // That reads or writes it.
  bool feeds_elementwise = false;
};

// The region's inputs and outputs in one run. They are dense and row-major.
struct Ports {
  std::function<Tensor(std::size_t index, Element type)> input;
  std::function<Tensor(std::size_t index, Element type, const Shape& shape)> output;
};

struct Program {
  std::vector<Variable> variables;
  std::vector<Step> steps;
};

// Consecutive elementwise steps of one shape join the sweep of the step before them.
void run(const Program& program, const Host& host, const Ports& ports);

}  // namespace mezzo::provider
